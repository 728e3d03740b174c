# MLPerf Storage: object detection for a B200, in 1.2 million JPEG files of 315 KiB.
model:
  name: retinanet
  type: cnn
framework: pytorch
dataset:
  data_folder: data/retinanet
  format: jpeg
  num_files_train: 1170301
  num_samples_per_file: 1
  record_length_bytes: 322957
reader:
  data_loader: pytorch
  batch_size: 24
  read_threads: 8
  file_shuffle: seed
  sample_shuffle: seed
  drop_last: true
train:
  epochs: 8
  computation_time: 0.04755
metric:
  au: 0.85
  size_rule: mlperf
