"""Stats the files of a walk while it goes on. Only one thread can list a folder, but any number can stat its files."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths, PathPacker, Paths
from dlio.resources import usable_cores
from dlio.storage.catalog import FileStats, FolderFiles, FoundFiles, hash_rows
from dlio.threads import TICK_SECONDS, ThreadPool

_RUN_FILES = 1000  # A thread takes at least so many at a time.
_RUNS_AHEAD = 64  # The walk waits when it is so far ahead of the threads, so that memory stays flat.
_MOST_THREADS = 8


def stamps_of(rows: Ints, asked_ns: int) -> Ints:
    """Return the stamps of files, from the rows of `Paths.stat`.

    The times of files move in ticks, so one that has only just changed could change again unnoticed. Its stamp is 0.
    """
    sizes, fingerprints, changed_ns, inodes, _ = rows
    tick_ns = np.where(changed_ns % 10**9, 20_000_000, 2 * 10**9)
    reliable = (sizes >= 0) & (asked_ns - changed_ns > tick_ns)
    return np.where(reliable, hash_rows(fingerprints, changed_ns, inodes), 0)


def describe(paths: Paths, files: Ints) -> FileStats:
    """Stat some files on this thread."""
    asked_ns = time.time_ns()
    rows = paths.stat(files)
    return FileStats(rows[0], rows[1], stamps_of(rows, asked_ns))


class _Collector:
    """Joins runs of paths into one list, and their stats into one table."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._records = bytearray()
        self._starts = bytearray()
        self._flags = bytearray()
        self._stats = bytearray()
        self._pending: deque[Future[bytes]] = deque()

    def runs(self, walk: Iterable[FolderFiles]) -> Iterator[ListedPaths]:
        """Yield the paths of a walk in runs. The last run is the only short one, and may be empty."""
        packer = PathPacker()
        for files in walk:
            packer.add_names(files.prefix, files.names)
            self._flags += files.flags
            self._check()
            if len(packer) >= _RUN_FILES:
                yield self._kept(packer.finish())
                packer = PathPacker()
        yield self._kept(packer.finish())

    def _kept(self, run: ListedPaths) -> ListedPaths:
        self._starts += (run.starts + len(self._records)).data
        self._records += run.data.data  # A record finds its model by a distance, so it can be moved.
        return run

    def describe_here(self, run: ListedPaths) -> None:
        self._stats += _table_of(run)

    def describe_on(self, pool: ThreadPool, run: ListedPaths) -> None:
        self._pending.append(pool.submit(_table_of, run))
        self.wait(_RUNS_AHEAD)

    def wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            while wait([self._pending[0]], TICK_SECONDS).not_done:
                self._check()
            self._stats += self._pending.popleft().result()

    def finish(self) -> FoundFiles:
        paths = ListedPaths.of(np.frombuffer(self._records, np.uint8), np.frombuffer(self._starts, np.int64))
        table = np.frombuffer(self._stats, np.int64).reshape(-1, len(FileStats._fields))
        return FoundFiles(paths, np.frombuffer(self._flags, np.uint8), table.T)


def _table_of(run: ListedPaths) -> bytes:
    """Return the stats of a run, with those of each file side by side."""
    return np.stack(describe(run, np.arange(len(run))), axis=1).tobytes()


def described(walk: Iterable[FolderFiles], check: Callable[[], None]) -> FoundFiles:
    """Return the files of a walk with their stats. `check` is called now and then, and may raise."""
    collector = _Collector(check)
    runs = collector.runs(walk)
    first = next(runs)
    if len(first) < _RUN_FILES:
        collector.describe_here(first)
        return collector.finish()
    with ThreadPool(min(usable_cores(), _MOST_THREADS), "stat") as pool:
        collector.describe_on(pool, first)
        for run in runs:
            collector.describe_on(pool, run)
        collector.wait(0)
    return collector.finish()
