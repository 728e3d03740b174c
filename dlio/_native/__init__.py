"""Cython kernels. Each checks its arguments, drops the GIL and does one thing."""
