"""The `pread` engine, which makes one call without the GIL for each table of requests. The others build on it."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from dlio._native.columns import Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.open_pattern import OpenPattern
from dlio._native.paths import Paths
from dlio._native.reads import Reader
from dlio._native.throttle import Throttle
from dlio.errors import DlioError, damaged
from dlio.resources import usable_cores
from dlio.storage.metered_file import MeteredFile, most_open_files
from dlio.storage.options import ReadOptions
from dlio.threads import ThreadPool

if TYPE_CHECKING:
    from dlio.meters.trace import Trace

PoolReader = Reader | Callable[[Ints, Bytes], None]


def calls_under_way(paths: Paths, waiting: Iterable[tuple[int, float]]) -> Iterator[tuple[float, Callable[[], str]]]:
    """Yield what the watchdog wants to know of each open or read that has not returned, from `Meter.waiting`."""
    for file, seconds in waiting:
        if seconds:
            yield seconds, partial(lambda file: f"reading {paths[file]}", file)


class Engine:
    """Reads tables of requests for one epoch or one restore, and counts what it moves.

    An event loop calls `read` and `run`, which use the engine's threads. Any thread may call `read_here`.
    """

    maps = False  # whether it copies from memory maps
    hidden_calls: str | None = None  # What to call its reads in a warning, if a tool such as Darshan cannot see them.

    @staticmethod
    def check(options: ReadOptions) -> None:
        """Refuse to run where this host lacks what the engine needs."""

    @staticmethod
    def threads_for(options: ReadOptions) -> int:
        """Return how many threads `run` has."""
        return options.threads

    def __init__(self, paths: Paths, options: ReadOptions, block: int) -> None:
        self.meters: list[Meter] = []
        self.retries = 0  # known once it is closed
        self.hints: dict[str, str] | None = None  # those that MPI-IO says are in effect
        self.trace: Trace | None = None
        self.on_progress: Callable[[], None] = lambda: None  # An engine may call it as a long request arrives.
        self._paths = paths
        self._throttle = Throttle(options.added_latency, options.bandwidth_limit)
        self._reader = Reader(paths, options.transfer_size or 0, self._throttle, most_open_files(), block)
        self.threads = self.threads_for(options)
        self._workers = ThreadPool(self.threads, "read")
        self._local = threading.local()
        self._stopped = threading.Event()

    def trace_to(self, trace: "Trace") -> None:
        """Add every request to a trace. Call this before the first read.

        A meter that exists by then belongs to a slot for a request in flight, and not to a thread.
        """
        self.trace = trace
        for number, meter in enumerate(self.meters):
            meter.track = trace.track(f"request-{number}", self._paths)

    def _meter(self) -> Meter:
        """Return this thread's meter."""
        meter: Meter | None = getattr(self._local, "meter", None)
        if meter is None:
            meter = Meter()
            self._local.meter = meter
            meter.track = self.trace.track(paths=self._paths) if self.trace else None
            self.meters.append(meter)
        return meter

    def read_here(self, requests: Ints, buffer: Bytes) -> None:
        """Read on the calling thread."""
        self._reader.read(requests, buffer, self._meter())

    def threads_at_once(self) -> int:
        """Return how many of the threads have a core to compute on at the same time."""
        return min(self.threads, usable_cores())

    def native_reader(self) -> Reader | None:
        """Return the reader, if all of this engine's reading is the reader's, so that it needs no GIL."""
        kind = type(self)
        return self._reader if kind.read is Engine.read and kind.read_here is Engine.read_here else None

    def pool_reader(self) -> PoolReader | None:
        """Return what the native pool reads with, or None if reads or closing files need the event loop."""
        return self.native_reader()

    def run_on_every_thread(self, work: Callable[[Meter], None], more: int) -> list[asyncio.Future[None]]:
        """Start `more` threads, and give each thread `work`, which must block. It is passed the thread's meter."""
        self._workers.grow(more)
        return [self.run(lambda: work(self._meter())) for _ in range(self.threads + more)]

    def _open_checked(self, file: int, path: str, flags: int) -> int:
        """Return a descriptor of a file that is still the one indexed, evicted if that is due."""
        descriptor = os.open(path, flags)
        try:
            self._reader.opened(file, descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _slow_down(self, began: float, length: int) -> None:
        """Hold back a request that began then, by time.monotonic, for as long as the throttle says."""
        if self._throttle.active:
            seconds = self._throttle.due(began, time.monotonic() - began, length) - time.monotonic()
            if seconds > 0 and self._stopped.wait(seconds):  # Its bytes must not count, or they would exceed the limit.
                raise DlioError("reading was stopped")

    def _too_short(self, file: int, offset: int, missing: int) -> DlioError:
        return damaged(self._paths[file], offset, f"the file ends {missing} or more bytes too soon")

    def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> asyncio.Future[None]:
        """Read `requests` in order. Then call `then` on a reader thread, the same one if possible."""

        def work() -> None:
            self.read_here(requests, buffer)
            if then:
                then()

        return self._workers.run(work)

    def run(self, work: Callable[[], object]) -> asyncio.Future[None]:
        """Do `work` on a reader thread."""
        return self._workers.run(work)

    def waiting(self) -> list[tuple[int, float]]:
        """Return the file and the seconds so far of calls under way. Any thread may call this."""
        return [meter.waiting() for meter in list(self.meters)]

    def _calls_for_each_open(self) -> int:
        """Return the metadata calls that each open brings with it: its close, and any fstat."""
        return 1 + self._reader.stats_at_open

    def metadata_calls(self) -> int:
        """Return the stat and close calls so far. A close counts from its open on. Any thread may call this."""
        opens = sum(meter.opens.count for meter in list(self.meters))
        return opens * self._calls_for_each_open() + self._reader.rechecks

    def source(self, file: int, size: int) -> MeteredFile:
        """Return a blocking file object, for the calling thread."""
        return MeteredFile(self._reader, self._meter(), file, self._paths[file], size)

    def follow(self, pattern: OpenPattern) -> None:
        """Open the files as the pattern says. Call this before any read."""
        self._reader.follow(pattern)

    def evict_at_open(self, most_bytes: int) -> None:
        """Drop each file of up to `most_bytes` from the page cache as it is first opened. Call this before any read."""
        self._reader.evict_at_open(most_bytes)

    def evict_again(self, files: list[int]) -> None:
        """Let the next open of each of `files` evict it, as the first did."""
        self._reader.evict_again(files)

    def check_open(self, files: Ints | None) -> None:
        """Raise if one of `files`, or of all, has been written to since it was opened."""
        self._reader.check_open(files)

    def close_files(self, files: Ints) -> None:
        """Close files that no request is reading any more."""
        self.check_open(files)
        self._close_files(files)

    def _close_files(self, files: Ints | None) -> None:
        self._reader.close(files)

    def stop(self) -> None:
        """Cut short the reads that are under way. Any thread may call this."""
        self._reader.stop()
        self._stopped.set()

    async def close(self) -> None:
        """Wait for the reads that are under way on the event loop, and shut down."""
        self.shut_down()

    def shut_down(self) -> None:
        """End the threads and close every file. If a thread is stuck in a call, the files close when it returns."""
        if self._workers.close():
            self._close_files(None)
