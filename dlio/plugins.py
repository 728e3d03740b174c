"""What other packages implement to add a format or an engine. docs/plugins.md shows how they are registered."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, BinaryIO, Literal, NamedTuple

from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Engine", "Format", "Samples"]


class Samples(NamedTuple):
    """Where a file's samples lie, in ascending order, and their type and shape. One length of `shape` may be -1."""

    offsets: ArrayLike
    lengths: ArrayLike
    dtype: DTypeLike = "uint8"
    shape: Sequence[int] = (-1,)


class Format(ABC):
    """A format that dlio can read. One instance serves many threads. Raise ValueError for a corrupt file."""

    suffixes: Sequence[str] = ()
    access: Literal["stream", "indexed"] = "indexed"

    def recognises(self, head: bytes) -> bool:
        """Return whether a file with another suffix, which begins with these bytes, is of this format."""
        return False

    @abstractmethod
    def locate(self, file: BinaryIO) -> Samples:
        """Find the samples, before the first epoch."""

    def decode(self, data: memoryview) -> ArrayLike:
        """Override this where the stored bytes are not the sample itself. Its shape must then have no -1."""
        return data


class Engine(ABC):
    """A way to read files. One instance serves `read_threads` threads for an epoch. Raise OSError for a failure."""

    @abstractmethod
    def open(self, path: str) -> Any:
        """Return a handle, which one thread uses at a time."""

    @abstractmethod
    def read(self, handle: Any, offset: int, out: memoryview) -> int:
        """Make one request, and return how many bytes of `out` it filled: 0 only at the end of the file."""

    @abstractmethod
    def close(self, handle: Any) -> None:
        """Close a handle."""
