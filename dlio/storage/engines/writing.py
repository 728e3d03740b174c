"""The engine for writes. Every request passes through it to be timed, traced, and slowed if that is asked for."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import ListedPaths, Paths
from dlio._native.throttle import Throttle
from dlio.errors import DlioError
from dlio.meters.writes import WriteStats
from dlio.storage.options import WriteOptions
from dlio.storage.sink import Sink

if TYPE_CHECKING:
    from dlio._native.blocks import BlockPaths
    from dlio.meters.trace import Trace

# A callback that is told the bytes of each write, or 0 for other progress. It may raise to stop the writer.
Wrote = Callable[[int], None]


class Target(NamedTuple):
    """A file to write. It is named by its number, as in a read, so that a trace keeps no text for it."""

    paths: Paths
    file: int
    final_path: str | None = None  # Messages use this for a file that is written under a hidden name.

    @classmethod
    def of(cls, path: str, final_path: str | None = None) -> "Target":
        return cls(ListedPaths([path]), 0, final_path)

    @property
    def path(self) -> str:
        return self.paths[self.file]


class BlockJob(NamedTuple):
    """Some blocks of a KV cache to write, all of one size."""

    paths: "BlockPaths"
    files: list[int]
    size: int
    tables: Iterable[Ints]  # of their pieces, in order
    buffer: Bytes  # It holds any piece, and is aligned for O_DIRECT.
    direct_block: int
    renames: bool  # Whether a file has a temporary name until it is whole.


class WriteEngine(ABC):
    """Writes files for any number of threads at once. A backend's own engine makes the requests."""

    shares_files = False  # Whether several threads or ranks may write parts of one file.

    def __init__(self, options: WriteOptions, trace: "Trace | None") -> None:
        self.options = options
        self.stats = WriteStats()
        self.stopped = threading.Event()
        self._trace = trace
        self._throttle = Throttle(0, options.bandwidth_limit)
        self._local = threading.local()
        self._counting = threading.Lock()

    @property
    def retries(self) -> int:
        """The requests that failed and were made again."""
        return 0

    @property
    def is_traced(self) -> bool:
        return self._trace is not None

    def threads_for(self, file_bytes: int, threads: int) -> int:
        """Return how many files of that size to write at once, where the cores would keep `threads` busy."""
        return threads

    @abstractmethod
    def write_file(
        self, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote, *, goes_back: bool = False
    ) -> int:
        """Make a new file of about `size` bytes, have `fill` write it, and return its size.

        `goes_back` warns that `fill` returns to all parts of the file. If it does so unannounced, it may be run twice.
        """

    def write_part(self, target: Target, size: int, fill: Callable[[Sink], None], wrote: Wrote) -> int:
        """Have `fill` write to a file that this run has made, and return its size. It needs `shares_files`."""
        raise NotImplementedError

    def write_small_files(self, paths: Paths, files: Ints, data: bytes, bounds: Ints, wrote: Wrote) -> None:
        """Make new `files`, each of the `data` between two `bounds`."""
        view = memoryview(data)
        for file, start, end in zip(files.tolist(), bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):

            def fill(sink: Sink, part: memoryview = view[start:end]) -> None:
                sink.write(part)

            self.write_file(Target(paths, file), end - start, fill, wrote)

    def write_blocks(self, job: BlockJob, wrote: Wrote) -> int:
        """Make the blocks' bytes and write them. Return the metadata calls that it took, besides opens."""
        from dlio._native.blocks import fill_block

        for file in job.files:

            def fill(sink: Sink, block: int = job.paths.hash_of(file)) -> None:
                for offset in range(0, job.size, len(job.buffer)):
                    piece = job.buffer[: job.size - offset]
                    fill_block(piece, block, offset)
                    sink.write(piece)

            self.write_file(Target(job.paths, file), job.size, fill, wrote)
        return 0

    def flush(self, folder: str) -> None:
        """Wait until all that this host has written below a folder is on the storage."""
        return

    def stop(self) -> None:
        """Make every write, now and later, end with an error. Any thread may call this."""
        self.stopped.set()

    def close(self) -> None:
        """Let go of connections."""
        return

    # The sinks report each call here. Times are by `perf_counter`.

    def check(self) -> None:
        """Raise if the engine has been stopped."""
        if self.stopped.is_set():
            raise DlioError("writing was stopped")

    def pace(self, began: float, ended: float, size: int) -> float:
        """After a write, wait for as long as any bandwidth limit says, and return the time at the end."""
        if not self._throttle.active:
            return ended
        # A sleep ends late. The next in the same file is shorter by as much, so that the overruns do not add up.
        late = getattr(self._local, "late_seconds", 0.0)
        due = self._throttle.due(began - late, ended - began, size)
        if due <= ended:
            self._local.late_seconds = min(late, ended - due)
            return ended
        self.stopped.wait(due - ended)
        self.check()  # A write whose wait was cut short must not count, or the rate would exceed the limit.
        ended = perf_counter()
        self._local.late_seconds = max(0.0, ended - due)
        return ended

    def count(self, *, bytes_written: int = 0, opens: int = 0) -> None:
        with self._counting:
            self.stats.bytes_written += bytes_written
            self.stats.opens += opens

    def count_write(self, target: Target, began: float, offset: int, size: int, ended: float | None = None) -> None:
        """Count a write request that has just ended, after holding it back if there is a bandwidth limit."""
        self.count_paced_write(target, began, self.pace(began, ended or perf_counter(), size), offset, size)

    def count_paced_write(self, target: Target, began: float, ended: float, offset: int, size: int) -> None:
        """Count a write request that `pace` has already held back."""
        self.stats.requests.add(ended - began)
        self.count(bytes_written=size)
        if self._trace:
            self._trace.request("write", began, ended, target.paths, target.file, offset, size)

    def count_open(self, target: Target, began: float, ended: float | None = None) -> None:
        """Count the open of a file."""
        self._local.late_seconds = 0.0  # An overrun in one checkpoint must not let the next exceed the limit.
        self.count(opens=1)
        if self._trace:
            self._trace.request("open", began, ended or perf_counter(), target.paths, target.file)

    def count_fsync(self, target: Target, began: float, ended: float | None = None) -> None:
        """Count a flush, which by default has just ended."""
        ended = ended or perf_counter()
        self.stats.fsyncs.add(ended - began)
        if self._trace:
            self._trace.request("fsync", began, ended, target.paths, target.file)
