# KV-cache offload for DeepSeek-V3: 16 users talk for a minute, in blocks of 17 MiB.
workflow:
  kv_cache: true
model:
  name: deepseek_v3
kv_cache:
  folder: kv_cache/deepseek_v3
  # Each of 61 layers keeps one latent vector of 512 + 64 values, of 2 bytes each.
  bytes_per_token: 70272
  first_token_target: 2
  # Round figures for eight H200. Put your own in their place.
  prefill_tokens_per_second: 10000
  decode_tokens_per_second: 30
