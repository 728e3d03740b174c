# MLPerf Storage: recommendation for a B200, which reads 40 of the 200 columns of 1,024 Parquet files.
model:
  name: dlrm
framework: pytorch
workflow:
  generate_data: false
dataset:
  data_folder: data/dlrm_parquet
  format: parquet
  num_files_train: 1024
  num_samples_per_file: 4718592
  record_length_bytes: 761
  parquet:
    row_group_size: 6144
    columns:
      - {name: feature, dtype: int8, read: true, at: [116, 169, 180, 186]}
      - {name: feature, dtype: float16, read: true, at: [58, 68, 92, 97]}
      - {name: feature, dtype: float32, read: true, at: [11, 17, 18, 25, 31, 41, 43, 49, 53, 59, 67, 71, 74, 88, 90, 91,
          93, 96, 137, 141, 147, 155, 158, 160, 162, 189, 195]}
      - {name: feature, dtype: float64, read: true, at: [20, 75, 94, 117, 154]}
      - {name: feature, dtype: int8, read: false, at: [7, 9, 14, 37, 38, 39, 45, 51, 52, 56, 63, 66, 77, 80, 81, 85, 87,
          89, 98, 112, 115, 119, 122, 123, 124, 126, 127, 129, 142, 143, 150, 151, 152, 157, 172, 174, 175, 176, 177,
          187, 191]}
      - {name: feature, dtype: float16, read: false, at: [0, 1, 5, 8, 15, 19, 24, 27, 28, 34, 35, 40, 42, 61, 65, 70,
          72, 76, 84, 86, 99, 100, 102, 105, 106, 113, 114, 120, 121, 125, 130, 133, 134, 136, 140, 159, 161, 163, 165,
          167, 171, 178, 179, 184, 188, 199]}
      - {name: feature, dtype: float32, read: false, at: [4, 6, 10, 13, 16, 26, 29, 33, 50, 54, 55, 57, 64, 69, 73, 78,
          82, 83, 103, 107, 109, 118, 128, 131, 145, 156, 168, 193, 196]}
      - {name: feature, dtype: float64, read: false, at: [2, 3, 12, 21, 22, 23, 30, 32, 36, 44, 46, 47, 48, 60, 62, 79,
          95, 101, 104, 108, 110, 111, 132, 135, 138, 139, 144, 146, 148, 149, 153, 164, 166, 170, 173, 181, 182, 183,
          185, 190, 192, 194, 197, 198]}
reader:
  data_loader: pytorch
  batch_size: 16384
  read_threads: 4
  file_shuffle: seed
  drop_last: true
train:
  epochs: 1
  computation_time: 0.000375
metric:
  au: 0.7
  size_rule: mlperf
