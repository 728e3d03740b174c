# MLPerf Storage: dlrm for an MI355.
defaults: [dlrm_b200]
train:
  computation_time: 0.0005625
