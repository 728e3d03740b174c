# KV-cache offload for Llama 3 8B: 16 users talk for a minute, in blocks of 32 MiB.
workflow:
  kv_cache: true
model:
  name: llama3_8b
  num_layers: 32
  transformer:
    hidden_size: 4096
    num_attention_heads: 32
    num_kv_heads: 8
kv_cache:
  folder: kv_cache/llama3_8b
  first_token_target: 2
  # Round figures for one H100. Put your own in their place.
  prefill_tokens_per_second: 25000
  decode_tokens_per_second: 100
