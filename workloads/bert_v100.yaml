# DLIO: BERT for a V100, in TFRecord files of 2,500-byte samples, with a checkpoint every 250 steps.
model:
  name: bert
  model_size_bytes: 4034713312
framework: tensorflow
workflow:
  checkpoint: true
dataset:
  data_folder: data/bert
  format: tfrecord
  file_prefix: part
  num_files_train: 500
  num_samples_per_file: 313532
  record_length_bytes: 2500
reader:
  data_loader: tensorflow
  batch_size: 48
  read_threads: 1
  computation_threads: 1
  transfer_size: 256KiB
  file_shuffle: seed
  sample_shuffle: seed
  drop_last: true
train:
  computation_time: 0.968
  total_training_steps: 1000
  seed_change_epoch: false
checkpoint:
  checkpoint_folder: checkpoints/bert
  steps_between_checkpoints: 250
