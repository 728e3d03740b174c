# DLIO's Llama 2 7B checkpoints: 87.9 GiB each, with ZeRO 1.
model:
  name: llama_7b
  type: transformer
  num_layers: 32
  transformer:
    vocab_size: 32000
    hidden_size: 4096
    ffn_hidden_size: 11008
    num_attention_heads: 32
    num_kv_heads: 32
  parallelism:
    tensor: 1
    pipeline: 1
    zero_stage: 1
framework: pytorch
workflow:
  train: false
  checkpoint: true
checkpoint:
  checkpoint_folder: checkpoints/llama_7b
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
