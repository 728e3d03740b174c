# MLPerf Storage: text to image for a B200, in 4,296 Parquet files of 288 rows of 2.1 MiB.
model:
  name: flux
framework: pytorch
workflow:
  generate_data: false
dataset:
  data_folder: data/flux
  format: parquet
  num_files_train: 4296
  num_samples_per_file: 288
  record_length_bytes: 2164832
  parquet:
    columns:
      - {name: t5_encodings, dtype: float32, size: 524328}
      - {name: clip_encodings, dtype: float32, size: 409}
      - {name: mean, dtype: float32, size: 8232}
      - {name: logvar, dtype: float32, size: 8232}
      - {name: timestamp, dtype: float32, size: 7}
reader:
  data_loader: pytorch
  batch_size: 48
  read_threads: 8
  file_shuffle: seed
  drop_last: true
train:
  epochs: 1
  computation_time: 1.35
metric:
  au: 0.9
  size_rule: mlperf
