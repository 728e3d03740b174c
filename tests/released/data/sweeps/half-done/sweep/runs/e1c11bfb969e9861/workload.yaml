workflow:
  generate_data: true
dataset:
  data_folder: generated/tfrecord-1858d05f
  format: tfrecord
  num_files_train: 2
  num_samples_per_file: 4
  record_length_bytes: 100
reader:
  batch_size: 2
train:
  computation_time: 0.05
output:
  folder: /scratch/sweeps/half-done/sweep/runs/e1c11bfb969e9861
