"""Networks for real steps: each is described once, and built natively in every framework."""
