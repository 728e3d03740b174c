"""The ways to turn a rank's share of a checkpoint into files, and to read them back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from time import perf_counter

from dlio._native.buffers import Pool
from dlio.errors import damaged
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import Shard
from dlio.phases.checkpoint.payload import Payload
from dlio.phases.checkpoint.record import CheckpointRecord
from dlio.phases.checkpoint.store import SPAN_BYTES, CheckpointStore

NOT_AS_WRITTEN = "it does not hold the bytes that were written"


class Serializer(ABC):
    def __init__(self, store: CheckpointStore) -> None:
        self.store = store

    def prepare(self, record: CheckpointRecord, shards: Sequence[Shard], check: Callable[[], None]) -> None:  # noqa: B027
        """Make, off the clock, what a real training would already hold."""

    def release(self) -> None:  # noqa: B027
        """Let go of that."""

    @abstractmethod
    def write(self, record: CheckpointRecord, shard: Shard, heartbeat: Heartbeat) -> None:
        """Write one file."""

    @abstractmethod
    def restore(self, record: CheckpointRecord, shard: Shard, size: int, heartbeat: Heartbeat) -> float:
        """Read one file of `size` bytes, and verify every byte of its tensors. Return the seconds on the clock."""


class RawSerializer(Serializer):
    """A file is its tensors' bytes and nothing else. They are made, and verified, a request at a time."""

    def write(self, record: CheckpointRecord, shard: Shard, heartbeat: Heartbeat) -> None:
        self.store.write(record.name, shard.name, Payload(record, shard.name), shard.size, heartbeat)

    def restore(self, record: CheckpointRecord, shard: Shard, size: int, heartbeat: Heartbeat) -> float:
        store = self.store
        payload = Payload(record, shard.name)
        began = perf_counter()
        path = store.path(record.name, shard.name)
        spans = range(0, size, SPAN_BYTES)
        if size != shard.size:
            raise damaged(path, min(size, shard.size), f"it has {size:,} bytes, and {shard.size:,} were written")
        starts = iter(spans)
        threads = min(store.workload.checkpoint.read_threads, len(spans))

        def work(_: int) -> None:
            with closing(store.reading(path, heartbeat)) as reading:
                buffer = pool.take(min(reading.request_bytes, size))
                for start in starts:
                    for offset in range(start, min(start + SPAN_BYTES, size), len(buffer)):
                        reading.read(offset, piece := buffer[: size - offset])
                        if (wrong := payload.first_wrong(piece, offset)) is not None:
                            raise damaged(path, wrong, NOT_AS_WRITTEN)
                        heartbeat.moved(len(piece))

        with closing(Pool()) as pool:
            heartbeat.share(work, range(threads), threads, store.abort)
        return perf_counter() - began
