# MLPerf Storage's Llama 3 8B checkpoints: 104.7 GiB each, from 8 ranks, with ZeRO 3.
model:
  name: llama3_8b
  type: transformer
  num_layers: 32
  transformer:
    vocab_size: 128256
    hidden_size: 4096
    ffn_hidden_size: 14336
    num_attention_heads: 32
    num_kv_heads: 8
  parallelism:
    tensor: 1
    pipeline: 1
    zero_stage: 3
framework: pytorch
workflow:
  train: false
  checkpoint: true
checkpoint:
  checkpoint_folder: checkpoints/llama3_8b
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
