parameters:
  workflow.checkpoint: true
  checkpoint.fsync: true
  model.model_size_bytes: 100
  reader.data_loader: synthetic
  dataset.num_files_train: 4
  dataset.record_length_bytes: "$(50 * ${launch.ranks})$"
  launch.ranks: 2
repeats: 2
