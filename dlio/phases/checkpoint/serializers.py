"""The ways to turn a rank's share of a checkpoint into files, and to read them back."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import Bytes
from dlio.errors import DlioError, damaged
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.layout import Shard
from dlio.phases.checkpoint.payload import BLOCK_BYTES
from dlio.phases.checkpoint.record import CheckpointRecord
from dlio.phases.checkpoint.store import CheckpointStore, transfer_bytes
from dlio.storage.engines.pread import Engine
from dlio.storage.sink import Sink
from dlio.workload.keys.checkpoint import CheckpointKeys

NOT_AS_WRITTEN = "it does not hold the bytes that were written"
SPAN_BYTES = 16 << 20  # A thread moves about so much of a file before it takes the next span that no other has.
_MOST_REQUESTS = 256  # A piece has no more, so that a run shows progress however small its requests are.


def whole_requests(request_bytes: int, most_bytes: int) -> int:
    """Return the size of a piece of a file: as many requests as fit in `most_bytes`, and at least one."""
    return request_bytes * max(1, min(most_bytes // request_bytes, _MOST_REQUESTS))


class StoredShard(NamedTuple):
    """One file of a checkpoint, ready to be read through an engine."""

    path: str
    size: int
    engine: Engine
    # The engine has the path once for each thread, so each gets a descriptor. The kernel reads ahead for each of those.
    files: range

    def read(self, thread: int, offset: int, out: Bytes) -> None:
        """Fill `out` from `offset` on, through the descriptor of that thread."""
        try:
            self.engine.read_here(np.array([[self.files[thread], 0, len(out), offset, 0, 0]], np.int64), out)
        except DlioError as error:  # The native reader takes every file for a dataset's when it names the key.
            error.args = (str(error).replace("Set reader.odirect", "Set checkpoint.odirect"),)
            raise


class Serializer(ABC):
    """One rank's way to write and restore its files."""

    read_threads = 1

    def __init__(self, store: CheckpointStore) -> None:
        self.store = store

    def prepare(self, record: CheckpointRecord, shards: Sequence[Shard], check: Callable[[], None]) -> None:
        """Make, off the clock, what a real training would already hold."""
        return

    def release(self) -> None:
        """Free what `prepare` made."""
        return

    def prepare_restore(self, check: Callable[[], None]) -> None:
        """Make, off the clock, what a real training would restore into."""
        return

    def close(self) -> None:
        """Let go of what it shares with other ranks."""
        return

    @abstractmethod
    def write_share(self, record: CheckpointRecord, shards: Sequence[Shard], heartbeat: Heartbeat) -> None:
        """Write this rank's files."""

    @abstractmethod
    def restore_share(
        self, record: CheckpointRecord, files: Sequence[tuple[Shard, StoredShard]], heartbeat: Heartbeat
    ) -> float:
        """Read this rank's part of a checkpoint, and verify every byte of it. Return the seconds on the clock."""


class FileSerializer(Serializer):
    """Each file stands by itself, so a rank takes its own one after another."""

    def write_share(self, record: CheckpointRecord, shards: Sequence[Shard], heartbeat: Heartbeat) -> None:
        for shard in shards:
            with heartbeat.doing(f"writing {self.store.path(record.name, shard.name)}"):
                self.write(record, shard, heartbeat)

    def restore_share(
        self, record: CheckpointRecord, files: Sequence[tuple[Shard, StoredShard]], heartbeat: Heartbeat
    ) -> float:
        seconds = 0.0
        for shard, stored in files:
            with heartbeat.doing(f"reading {stored.path}"):
                seconds += self.restore(record, shard, stored, heartbeat)
                stored.engine.close_files(np.array(stored.files))
        return seconds

    @abstractmethod
    def write(self, record: CheckpointRecord, shard: Shard, heartbeat: Heartbeat) -> None:
        """Write one file."""

    @abstractmethod
    def restore(self, record: CheckpointRecord, shard: Shard, stored: StoredShard, heartbeat: Heartbeat) -> float:
        """Read one file, and verify every byte of its tensors. Return the seconds on the clock."""


class _Spans:
    """Deals a file's spans to threads, and cuts each into pieces that are a whole number of requests."""

    def __init__(self, size: int, keys: CheckpointKeys, usual_bytes: int) -> None:
        request = transfer_bytes(keys)
        piece = whole_requests(request, BLOCK_BYTES) if request else usual_bytes
        if keys.odirect:  # Each piece has to begin on a block, also where a request is less than a page.
            piece -= piece % mmap.PAGESIZE
        self.piece_bytes = min(piece, size)
        self._size = size
        self._span_bytes = piece * max(1, SPAN_BYTES // piece)
        starts = range(0, size, self._span_bytes)
        self.count = len(starts)
        self._starts = iter(starts)

    def pieces(self, buffer: Bytes) -> Iterator[tuple[int, Bytes]]:
        """Yield one thread's offsets, each with as much of `buffer` as its piece takes."""
        for start in self._starts:
            for offset in range(start, min(start + self._span_bytes, self._size), len(buffer)):
                yield offset, buffer[: self._size - offset]


class RawSerializer(FileSerializer):
    """The `stream` writer. A file is its tensors' bytes alone, which are made and verified a piece at a time."""

    def __init__(self, store: CheckpointStore) -> None:
        super().__init__(store)
        self._keys = store.workload.checkpoint
        self._buffers = Pool()
        self.read_threads = self._keys.read_threads

    def _buffer(self, spans: _Spans) -> Bytes:
        return self._buffers.take(spans.piece_bytes, mmap.PAGESIZE)

    def write(self, record: CheckpointRecord, shard: Shard, heartbeat: Heartbeat) -> None:
        engine = self.store.write_engine
        assert engine
        target = self.store.target(record.name, shard.name)
        payload = record.payload(shard.name)
        spans = _Spans(shard.size, self._keys, BLOCK_BYTES)
        threads = min(self._keys.write_threads, spans.count) if engine.shares_files else 1

        def fill(sink: Sink) -> None:
            for offset, piece in spans.pieces(self._buffer(spans)):
                payload.fill(piece, offset)
                sink.write_at(offset, piece)

        def write_part(_thread: int) -> None:
            engine.write_part(target, shard.size, fill, heartbeat.moved)

        def fill_in_parts(_sink: Sink) -> None:
            heartbeat.in_threads("write", write_part, threads, engine.stop)

        def write_alone(_thread: int) -> None:
            self.store.write_file(record.name, target, shard.size, fill, heartbeat.moved)

        if threads > 1:
            self.store.write_file(record.name, target, shard.size, fill_in_parts, heartbeat.moved)
        else:  # Even one writer gets a thread, so that this one stays free to end a request that hangs.
            heartbeat.in_threads("write", write_alone, 1, engine.stop)

    def restore(self, record: CheckpointRecord, shard: Shard, stored: StoredShard, heartbeat: Heartbeat) -> float:
        size = stored.size
        if size != shard.size:
            raise damaged(stored.path, min(size, shard.size), f"it has {size:,} bytes, and {shard.size:,} were written")
        payload = record.payload(shard.name)
        began = perf_counter()
        spans = _Spans(size, self._keys, self.store.backend.request_bytes)

        def read_and_verify(thread: int) -> None:
            for offset, piece in spans.pieces(self._buffer(spans)):
                stored.read(thread, offset, piece)
                if (wrong := payload.first_wrong(piece, offset)) is not None:
                    raise damaged(stored.path, wrong, NOT_AS_WRITTEN)
                heartbeat.moved(len(piece))

        heartbeat.in_threads("restore", read_and_verify, min(self.read_threads, spans.count), stored.engine.stop)
        return perf_counter() - began
