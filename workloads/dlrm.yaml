# DLIO: recommendation, in one indexed binary file of 1,024 samples of 640 MiB. MLPerf's is dlrm_b200.
model:
  name: dlrm
framework: pytorch
dataset:
  data_folder: data/dlrm
  format: indexed_binary
  num_files_train: 1
  num_samples_per_file: 1024
  record_length_bytes: 640MiB
reader:
  data_loader: pytorch
  sample_shuffle: random
  drop_last: true
train:
  computation_time: 0.064296
