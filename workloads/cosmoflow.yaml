# Cosmological parameters, as in DLIO 2020: 64 GiB in 1,024 TFRecord files.
model:
  name: cosmoflow
workflow:
  generate_data: true
dataset:
  data_folder: data/cosmoflow
  format: tfrecord
  num_files_train: 1024
  num_samples_per_file: 512
  record_length_bytes: 128KiB
reader:
  file_access: multi
  transfer_size: 1MiB
  read_threads: 8
  computation_threads: 8
