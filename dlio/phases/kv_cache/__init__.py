"""KV-cache offload: requests load the cached blocks of their prompts, and store the new ones."""
