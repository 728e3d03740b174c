# DLIO: one epoch of resnet50, with batches of 64.
defaults: [resnet50_v100]
train:
  computation_time: 0.098
  epochs: 1
