workflow:
  generate_data: true
dataset:
  data_folder: generated/npz-6737eb84
  format: npz
  num_files_train: 2
  num_samples_per_file: 4
  record_length_bytes: 100
reader:
  batch_size: 2
train:
  computation_time: 0.05
output:
  folder: /scratch/sweeps/half-done/sweep/runs/15ff2546e40ef572
