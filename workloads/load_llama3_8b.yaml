# Loading Llama 3 8B for inference: 15.0 GiB in 4 files, on one rank or on each of many.
model:
  name: llama3_8b
  num_layers: 32
  model_datatype: bf16
  transformer:
    vocab_size: 128256
    hidden_size: 4096
    ffn_hidden_size: 14336
    num_attention_heads: 32
    num_kv_heads: 8
  parallelism:
    tensor: 1
workflow:
  train: false
  model_load: true
model_load:
  folder: models/llama3_8b
