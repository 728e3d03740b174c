# Cancer gene expression, as in DLIO 2020: 280 MiB in one CSV file.
model:
  name: candle
workflow:
  generate_data: true
dataset:
  data_folder: data/candle
  format: csv
  num_files_train: 1
  num_samples_per_file: 1120
  record_length_bytes: 256KiB
reader:
  file_access: shared
