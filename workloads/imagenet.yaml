# Image classification, as in DLIO 2020: 256 GiB in 1,024 TFRecord files.
model:
  name: imagenet
workflow:
  generate_data: true
dataset:
  data_folder: data/imagenet
  format: tfrecord
  num_files_train: 1024
  num_samples_per_file: 1024
  record_length_bytes: 256KiB
reader:
  file_access: multi
  transfer_size: 1MiB
  read_threads: 8
  computation_threads: 8
