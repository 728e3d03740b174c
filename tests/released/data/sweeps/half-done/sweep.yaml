parameters:
  workflow.generate_data: true
  dataset.data_folder: generated
  dataset.num_files_train: 2
  dataset.num_samples_per_file: 4
  dataset.record_length_bytes: 100
  train.computation_time: 0.05
variables:
  reader.batch_size: [2, 4]
  dataset.format: [npz, tfrecord]
