# MLPerf Storage: flux for an MI355.
defaults: [flux_b200]
reader:
  batch_size: 72
train:
  computation_time: 2.025
