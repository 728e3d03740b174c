"""Checkpoints: when they are due, and what each rank writes."""
