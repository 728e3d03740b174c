# DLIO's Llama 3 70B checkpoints: 911.2 GiB each, from a multiple of 8 ranks, with ZeRO 3.
model:
  name: llama_70b_zero3
  type: transformer
  num_layers: 80
  transformer:
    vocab_size: 128256
    hidden_size: 8192
    ffn_hidden_size: 28672
    num_attention_heads: 128
    num_kv_heads: 8
  parallelism:
    tensor: 8
    pipeline: 1
    zero_stage: 3
framework: pytorch
workflow:
  train: false
  checkpoint: true
checkpoint:
  checkpoint_folder: checkpoints/llama_70b
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
