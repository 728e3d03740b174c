# DLIO: resnet50 for a V100.
defaults: [resnet50_h100]
metric:
  size_rule: null
reader:
  batch_size: 64
train:
  computation_time: 0.195
