"""Checkpoints: their sizes, when they are due, and how they are written and restored."""
