"""How many accelerators the storage can feed, and why no more."""
