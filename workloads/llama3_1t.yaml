# MLPerf Storage's Llama 3 1T checkpoints: 15.1 TiB each, from 1,024 ranks, with ZeRO 1.
model:
  name: llama3_1t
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
  train: false
  checkpoint: true
checkpoint:
  checkpoint_folder: checkpoints/llama3_1t
  num_checkpoints_write: 10
  num_checkpoints_read: 10
  time_between_checkpoints: 5
  fsync: true
