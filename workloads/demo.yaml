# A few seconds on this disk: makes 256 MiB, feeds one accelerator that wants 400 MiB/s, and cleans up.
workflow:
  generate_data: true
dataset:
  data_folder: data/demo
  format: tfrecord
  num_files_train: 16
  num_samples_per_file: 128
  record_length_bytes: 128KiB
  keep_files: false
reader:
  batch_size: 32
  read_threads: 4
  file_shuffle: seed
train:
  epochs: 4
  computation_time: 0.01
