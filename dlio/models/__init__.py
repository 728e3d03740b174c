"""Networks for real steps. Each is described once, and built from the native layers of every framework."""
