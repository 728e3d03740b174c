# DLIO: cosmoflow for a V100, with no shuffle.
defaults: [cosmoflow_h100]
metric:
  size_rule: null
  au: null
reader:
  file_shuffle: null
  sample_shuffle: null
  shuffle_size: null
train:
  computation_time: 0.00936
