# KV-cache offload for Llama 3 70B: 16 users talk for a minute, in blocks of 80 MiB.
workflow:
  kv_cache: true
model:
  name: llama3_70b
  num_layers: 80
  transformer:
    hidden_size: 8192
    num_attention_heads: 64
    num_kv_heads: 8
kv_cache:
  folder: kv_cache/llama3_70b
  first_token_target: 2
  # Round figures for eight H100. Put your own in their place.
  prefill_tokens_per_second: 20000
  decode_tokens_per_second: 50
