# MLPerf Storage's KV-cache option 1: Llama 3 8B, 200 users and no memory tier, for 300 s.
workflow:
  kv_cache: true
model:
  name: llama3_8b
  num_layers: 32
  transformer:
    hidden_size: 4096
    num_attention_heads: 32
    num_kv_heads: 8
train:
  seed: 42
kv_cache:
  folder: kv_cache/mlperf
  pattern: mlperf
  users: 200
  duration: 300
  read_threads: 200
  write_threads: 16
  # Nothing is computed. The verdict compares loading with this rate.
  prefill_tokens_per_second: 25000
