"""What every engine does."""

import asyncio
import resource
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio._native.reads import Meter, Reader, Throttle
from dlio.storage.source import Source
from dlio.workload import Workload


def most_open_files() -> int:
    """Return how many files an engine may keep open: half of what the process may have."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63, 2**20) // 2


class Engine(ABC):
    """Reads tables of requests for one epoch, `reader.read_threads` at a time, and counts what it moves.

    `read` and `run` are called from the event loop.
    """

    def __init__(self, paths: Paths, workload: Workload) -> None:
        self.meters: list[Meter] = []
        self._paths = paths
        self._throttle = Throttle(workload.storage.added_latency or 0, workload.storage.bandwidth_limit or 0)
        self._reader = Reader(paths, workload.reader.transfer_size or 0, self._throttle, most_open_files())
        self._local = threading.local()

    def _meter(self) -> Meter:
        """Return this thread's meter."""
        meter: Meter | None = getattr(self._local, "meter", None)
        if meter is None:
            meter = self._local.meter = Meter()
            self.meters.append(meter)
        return meter

    @abstractmethod
    def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> asyncio.Future[None]:
        """Read `requests` in order. Then call `then` on a reader thread, the same one if possible."""

    @abstractmethod
    def run(self, work: Callable[[], object]) -> asyncio.Future[None]:
        """Do `work` on a reader thread."""

    def source(self, file: int, size: int) -> Source:
        """Return a blocking file object, for the calling thread."""
        return Source(self._reader, self._meter(), file, self._paths[file], size)

    def close_files(self, files: Ints) -> None:
        """Close files that no request is reading any more."""
        self._reader.close(files)

    def stop(self) -> None:
        """Cut short the reads that are under way. Any thread may call this."""
        self._reader.stop()

    async def close(self) -> None:
        """End the threads and close every file."""
        self._reader.close()
