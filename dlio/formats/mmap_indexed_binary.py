"""The same files as indexed binary. The name picks the engine that maps them."""

from dlio.formats.indexed_binary import FORMAT

__all__ = ["FORMAT"]
