workflow:
  checkpoint: true
dataset:
  num_files_train: 4
  record_length_bytes: 100
reader:
  data_loader: synthetic
checkpoint:
  fsync: true
model:
  model_size_bytes: 100
output:
  folder: /scratch/sweeps/finished/sweep/runs/af8a76e451fcd55d
