# DLIO's Llama 3 405B checkpoints: 5.2 TiB each, from a multiple of 256 ranks, with ZeRO 1.
model:
  name: llama_405b
  type: transformer
  num_layers: 126
  transformer:
    vocab_size: 128256
    hidden_size: 16384
    ffn_hidden_size: 53248
    num_attention_heads: 128
    num_kv_heads: 8
  parallelism:
    tensor: 8
    pipeline: 32
    zero_stage: 1
framework: pytorch
workflow:
  train: false
  checkpoint: true
checkpoint:
  checkpoint_folder: checkpoints/llama_405b
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
