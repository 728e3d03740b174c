# MLPerf Storage: cosmoflow for an A100.
defaults: [cosmoflow_h100]
train:
  computation_time: 0.00551
