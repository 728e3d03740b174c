# DLIO's 1T checkpoint: 15.1 TiB, from a multiple of 512 ranks, after an epoch on the default dataset.
model:
  name: llama_1t
  type: transformer
  num_layers: 128
  transformer:
    vocab_size: 128256
    hidden_size: 25872
    ffn_hidden_size: 98304
    num_attention_heads: 192
    num_kv_heads: 32
  parallelism:
    tensor: 8
    pipeline: 64
    zero_stage: 1
framework: pytorch
workflow:
  generate_data: true
  checkpoint: true
checkpoint:
  checkpoint_folder: checkpoints/llama_1t
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
