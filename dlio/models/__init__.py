"""The networks: our own, described once and built in each framework, and those that users bring."""
