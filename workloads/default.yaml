# DLIO: what dlio_benchmark runs with no workload. 72 small NPZ files, with an evaluation.
model:
  name: default
framework: pytorch
workflow:
  evaluation: true
dataset:
  data_folder: data/default
  format: npz
  num_files_train: 64
  num_files_eval: 8
  num_subfolders_train: 2
  num_subfolders_eval: 2
  num_samples_per_file: 1
  record_length_bytes: 4KiB
reader:
  data_loader: pytorch
  batch_size: 4
  drop_last: true
train:
  epochs: 10
  computation_time: 1
evaluation:
  eval_time: 0.5
