# Loading Llama 3 70B for inference: 131.4 GiB in 30 files, sliced over 8 ranks or a multiple of 8.
model:
  name: llama3_70b
  num_layers: 80
  model_datatype: bf16
  transformer:
    vocab_size: 128256
    hidden_size: 8192
    ffn_hidden_size: 28672
    num_attention_heads: 64
    num_kv_heads: 8
  parallelism:
    tensor: 8
workflow:
  train: false
  model_load: true
model_load:
  folder: models/llama3_70b
