# MLPerf Storage: ImageNet for an H100, in TFRecord files of 1,251 samples of 112 KiB.
# DLIO's file also sets record_length_bytes_resize, for which it copies nothing. Here it would add a copy.
model:
  name: resnet50
  type: cnn
framework: tensorflow
dataset:
  data_folder: data/resnet50
  format: tfrecord
  num_files_train: 1024
  num_samples_per_file: 1251
  record_length_bytes: 114660
reader:
  data_loader: tensorflow
  batch_size: 400
  read_threads: 8
  computation_threads: 8
  drop_last: true
train:
  epochs: 5
  computation_time: 0.224
metric:
  au: 0.9
  size_rule: mlperf
