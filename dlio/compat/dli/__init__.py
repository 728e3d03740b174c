"""The Deep Learning Inference benchmark (DLI): its XML files of tests and of hosts, and its table of results."""
