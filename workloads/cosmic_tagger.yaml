# Neutrino detector images, as in DLIO 2020: 1.6 GiB in one HDF5 file of 2 KiB chunks.
model:
  name: cosmic_tagger
workflow:
  generate_data: true
dataset:
  data_folder: data/cosmic_tagger
  format: hdf5
  num_files_train: 1
  num_samples_per_file: 43000
  record_length_bytes: 40KiB
  enable_chunking: true
  chunk_size: 2KiB
reader:
  file_access: shared
