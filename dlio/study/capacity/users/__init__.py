"""`dlio capacity` for a KV cache: the most users for whom the first token comes in time."""
