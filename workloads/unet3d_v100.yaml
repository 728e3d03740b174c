# DLIO: unet3d for a V100.
defaults: [unet3d_h100]
metric:
  size_rule: null
reader:
  batch_size: 4
train:
  computation_time: 1.3604
