"""The ways to turn a rank's share of a checkpoint into files, and to read them back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from time import perf_counter

from dlio._native.buffers import Pool
from dlio.checkpoint.layout import Shard
from dlio.checkpoint.pace import Pace
from dlio.checkpoint.payload import Payload
from dlio.checkpoint.record import Record
from dlio.checkpoint.shelf import SPAN_BYTES, Shelf
from dlio.errors import damaged

NOT_AS_WRITTEN = "it does not hold the bytes that were written"


class Writer(ABC):
    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def prepare(self, record: Record, shards: Sequence[Shard], check: Callable[[], None]) -> None:  # noqa: B027
        """Make, off the clock, what a real training would already hold."""

    def release(self) -> None:  # noqa: B027
        """Let go of that."""

    @abstractmethod
    def write(self, record: Record, shard: Shard, pace: Pace) -> None:
        """Write one file."""

    @abstractmethod
    def restore(self, record: Record, shard: Shard, size: int, pace: Pace) -> float:
        """Read one file of `size` bytes, and verify every byte of its tensors. Return the seconds on the clock."""


class Stream(Writer):
    """A file is its tensors' bytes and nothing else. They are made, and verified, a request at a time."""

    def write(self, record: Record, shard: Shard, pace: Pace) -> None:
        self.shelf.write(record.name, shard.name, Payload(record, shard.name), shard.size, pace)

    def restore(self, record: Record, shard: Shard, size: int, pace: Pace) -> float:
        shelf = self.shelf
        payload = Payload(record, shard.name)
        began = perf_counter()
        path = shelf.path(record.name, shard.name)
        spans = range(0, size, SPAN_BYTES)
        if size != shard.size:
            raise damaged(path, min(size, shard.size), f"it has {size:,} bytes, and {shard.size:,} were written")
        starts = iter(spans)
        threads = min(shelf.workload.checkpoint.read_threads, len(spans))

        def work(_: int) -> None:
            with closing(shelf.reading(path, pace)) as reading:
                buffer = pool.take(min(reading.request_bytes, size))
                for start in starts:
                    for offset in range(start, min(start + SPAN_BYTES, size), len(buffer)):
                        reading.read(offset, piece := buffer[: size - offset])
                        if (wrong := payload.first_wrong(piece, offset)) is not None:
                            raise damaged(path, wrong, NOT_AS_WRITTEN)
                        pace.moved(len(piece))

        with closing(Pool()) as pool:
            pace.share(work, range(threads), threads, shelf.abort)
        return perf_counter() - began
