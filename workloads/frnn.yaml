# Disruptions in fusion plasmas, as in DLIO 2020: 55 GiB in 28,000 NPZ files.
model:
  name: frnn
workflow:
  generate_data: true
dataset:
  data_folder: data/frnn
  format: npz
  num_files_train: 28000
  num_samples_per_file: 1024
  record_length_bytes: 2KiB
reader:
  file_access: multi
