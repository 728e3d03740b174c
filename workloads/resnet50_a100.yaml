# MLPerf Storage: resnet50 for an A100.
defaults: [resnet50_h100]
train:
  computation_time: 0.435
