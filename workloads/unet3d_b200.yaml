# MLPerf Storage: unet3d for a B200, with 7,200 files and no checkpoint.
defaults: [unet3d_h100]
workflow:
  checkpoint: false
checkpoint:
  checkpoint_folder: null
  checkpoint_after_epoch: null
  epochs_between_checkpoints: null
model:
  model_size_bytes: null
dataset:
  num_files_train: 7200
train:
  computation_time: 0.162
