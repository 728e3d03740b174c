# MLPerf Storage's KV-cache option 3: Llama 3 70B, 70 users and no memory tier, for 300 s.
workflow:
  kv_cache: true
model:
  name: llama3_70b
  num_layers: 80
  transformer:
    hidden_size: 8192
    num_attention_heads: 64
    num_kv_heads: 8
train:
  seed: 42
kv_cache:
  folder: kv_cache/mlperf
  pattern: mlperf
  users: 70
  duration: 300
  read_threads: 70
  write_threads: 4
  # Nothing is computed. The verdict compares loading with this rate.
  prefill_tokens_per_second: 20000
