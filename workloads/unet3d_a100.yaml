# MLPerf Storage: unet3d for an A100.
defaults: [unet3d_h100]
train:
  computation_time: 0.636
