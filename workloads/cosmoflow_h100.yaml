# MLPerf Storage: simulated universes for an H100, in TFRecord files of one 2.7 MiB sample.
model:
  name: cosmoflow
framework: tensorflow
dataset:
  data_folder: data/cosmoflow
  format: tfrecord
  num_files_train: 524288
  num_samples_per_file: 1
  record_length_bytes: 2828486
  record_length_bytes_stdev: 71311
reader:
  data_loader: tensorflow
  batch_size: 1
  read_threads: 4
  file_shuffle: seed
  sample_shuffle: seed
  shuffle_size: 2
  drop_last: true
train:
  epochs: 5
  computation_time: 0.0035
metric:
  au: 0.7
  size_rule: mlperf
