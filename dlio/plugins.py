"""What other packages implement to add a format, an engine or a store. docs/plugins.md shows how."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Literal, NamedTuple

from numpy.typing import ArrayLike, DTypeLike

__all__ = ["Backend", "Bucket", "Engine", "Format", "Samples", "Stat"]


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


class Bucket(NamedTuple):
    """The bucket of `SCHEME://NAME/PREFIX`, and the workload's keys that say how to reach it."""

    name: str
    endpoint_url: str | None = None
    anonymous: bool = False
    parts_in_flight: int = 4
    timeout_seconds: float | None = None  # for a server that sends nothing
    attempts: int = 5  # for each request within `upload`, or after the first within `list`


class Stat(NamedTuple):
    """An object's size, and a tag that changes when the object is written, such as its ETag."""

    size: int
    tag: str
    modified: float = 0  # in seconds since 1970, if it is known


class Backend(ABC):
    """A store of objects, for the places whose URLs begin with its scheme. One instance serves many threads.

    Raise FileNotFoundError for an absent object, and another OSError for any other failure. After a ConnectionError or
    a TimeoutError, dlio makes the request again and counts that.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    @abstractmethod
    def stat(self, key: str) -> Stat:
        """Describe an object."""

    @abstractmethod
    def list(self, prefix: str) -> Iterable[tuple[str, Stat]]:
        """Give every object whose key begins with `prefix`, which may end in the middle of a name."""

    @abstractmethod
    def read(self, key: str, offset: int, out: memoryview) -> Stat:
        """Make one request, which fills as much of `out` as the object has from `offset` on. Describe the object."""

    @abstractmethod
    def put(self, key: str, data: memoryview) -> None:
        """Write an object in one request. It appears whole or not at all, and replaces any other."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove an object."""

    def create(self, key: str, data: memoryview) -> None:
        """Override this where the store has a conditional write: as `put`, but raise FileExistsError if it is there."""
        raise NotImplementedError

    def upload(self, key: str, parts: Iterator[memoryview]) -> None:
        """Write a large object, whose parts have one size but for the last. If `parts` raises, it must not appear.

        Override this, or every object is put together in memory. dlio cannot call it again after a failure.
        """
        self.put(key, memoryview(b"".join(parts)))

    def endpoint(self) -> str | None:
        """Return the URL of the server, for the result to record. Override this where the store has a default."""
        return self.bucket.endpoint_url

    def close(self) -> None:
        """Let go of connections."""
        return
