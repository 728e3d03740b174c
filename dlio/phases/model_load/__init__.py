"""Loads a model of safetensors files on every rank at once, as an inference server does when it starts."""
