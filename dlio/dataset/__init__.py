"""Datasets: how they are generated and found, and the order in which their samples are read."""
