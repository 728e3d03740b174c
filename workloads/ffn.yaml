# Flood-filling networks for brain maps, as in DLIO 2020: 1.3 GiB in one HDF5 file.
model:
  name: ffn
workflow:
  generate_data: true
dataset:
  data_folder: data/ffn
  format: hdf5
  num_files_train: 1
  num_samples_per_file: 43008
  record_length_bytes: 32KiB
reader:
  file_access: shared
