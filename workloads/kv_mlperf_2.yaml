# MLPerf Storage's KV-cache option 2: Llama 3 8B, 100 users and a memory tier of 4 GiB, for 300 s.
defaults: [kv_mlperf_1]
kv_cache:
  users: 100
  read_threads: 100
  memory_bytes: 4GiB
