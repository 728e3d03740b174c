# A few seconds of KV-cache offload on this disk: 12 hasty users, a cache of 256 MiB, and nothing left behind.
workflow:
  kv_cache: true
kv_cache:
  folder: kv_cache/demo
  capacity_bytes: 256MiB
  bytes_per_token: 2KiB
  users: 12
  duration: 4
  think_time: 0.1
  first_token_target: 1
  prefill_tokens_per_second: 25000
  decode_tokens_per_second: 2000
