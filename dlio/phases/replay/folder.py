"""The folder of one replay, and the files that are in it when the replay begins."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import perf_counter

import numpy as np

from dlio._native.columns import Ints
from dlio._native.content import Content
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.errors import DlioError, failed
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.progress import Progress, log
from dlio.phases.replay.names import ROOT
from dlio.phases.replay.script import Script
from dlio.storage.backend import Backend
from dlio.storage.engines.writing import Target, WriteEngine, Wrote
from dlio.storage.options import WriteOptions
from dlio.storage.sink import Sink
from dlio.threads import ThreadPool

_PREFIX = "dlio-replay-"
_THREADS = 8
_PIECE_BYTES = 1 << 20
_SMALL_FILE_BYTES = 128 << 10
_SMALL_FILES_AT_ONCE = 64


def earlier_folders(place: str) -> list[str]:
    """Return the folders of other replays in a place."""
    return sorted(map(str, Path(place).glob(f"{_PREFIX}*")))


def _remove(folder: str, about_files: int, progress: Progress) -> None:
    """`fwalk` follows no link. A million files take a while, which is why this is not `shutil.rmtree`."""
    removed = 0
    try:
        with progress.task("Removing the files", about_files, "files") as show:
            for _, folders, files, descriptor in os.fwalk(folder, topdown=False):
                for name in files:
                    os.unlink(name, dir_fd=descriptor)
                    removed += 1
                    show(removed)
                for name in folders:
                    os.rmdir(name, dir_fd=descriptor)
        os.rmdir(folder)
    except OSError as error:
        log.warning("Some of the replay's files stay: %s", failed("remove", folder, error))


@contextmanager
def own_folder(backend: Backend, script: Script, cluster: Cluster, progress: Progress, *, keep: bool) -> Iterator[str]:
    """Make a new folder that only this user can enter, and remove it at the end. Every rank calls this.

    It holds nothing but what the replay makes, and that is never a link. So no path below it can lead elsewhere.
    """
    made = None

    def make() -> str:
        nonlocal made
        backend.make_folder(backend.place)
        try:
            made = tempfile.mkdtemp(prefix=_PREFIX, dir=os.path.abspath(backend.place))
        except OSError as error:
            raise failed("write in", backend.place, error) from None
        return made

    try:
        with cluster.together():  # No rank may still be at work when the files are removed.
            folder = cluster.first(make)
            if not os.path.isdir(folder):
                raise DlioError(
                    f"{backend.place} on {cluster.hosts[cluster.rank]} is not the folder that rank 0 sees. "
                    f"{backend.sharing_advice}"
                )
            yield folder
    finally:
        if made and not keep:
            _remove(made, max(script.initial.count, len(script.paths)), progress)


class _FileMaker:
    """Writes one rank's share of the files."""

    def __init__(self, engine: WriteEngine, paths: ListedPaths, sizes: Ints, seed: int, cluster: Cluster) -> None:
        self._engine = engine
        self._paths = paths
        self._sizes = sizes
        self._content = Content(seed)
        self._cluster = cluster
        self._lock = threading.Lock()
        self.written_bytes = 0

    @contextmanager
    def _watched(self, file: int) -> Iterator[Wrote]:
        with self._cluster.watchdog.doing(f"writing {self._paths[file]}") as alive:

            def wrote(length: int) -> None:
                alive()
                with self._lock:
                    self.written_bytes += length

            yield wrote

    def write_large(self, file: int) -> None:
        size = int(self._sizes[file])
        buffer = np.empty(min(size, _PIECE_BYTES), np.uint8)

        def fill(sink: Sink) -> None:
            for offset in range(0, size, _PIECE_BYTES):
                piece = buffer[: size - offset]
                self._content.fill(piece, file, offset, size)
                sink.write(piece)

        with self._watched(file) as wrote:
            self._engine.write_file(Target(self._paths, file), size, fill, wrote)

    def write_small(self, files: Ints) -> None:
        bounds = np.cumsum([0, *self._sizes[files].tolist()])
        data = np.empty(bounds[-1], np.uint8)
        for file, start, end in zip(files.tolist(), bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
            if end > start:
                self._content.fill(data[start:end], file, 0, end - start)
        with self._watched(int(files[0])) as wrote:
            self._engine.write_small_files(self._paths, files, data.tobytes(), bounds, wrote)

    def write_hollow(self, file: int) -> None:
        def fill(sink: Sink) -> None:
            sink.truncate(int(self._sizes[file]))

        with self._watched(file) as wrote:
            self._engine.write_file(Target(self._paths, file), 0, fill, wrote)


def _make_folders(folder: str, script: Script, cluster: Cluster) -> None:
    with cluster.watchdog.doing(f"making the folders in {folder}") as alive:
        for number in np.flatnonzero(script.initial.is_folder).tolist():
            path = f"{folder}/{script.paths[number]}"
            try:
                if number != ROOT:
                    os.mkdir(path)
            except OSError as error:
                raise failed("create", path, error) from None
            alive()
            cluster.check()


def _files_to_make(folder: str, script: Script) -> tuple[ListedPaths, Ints, Ints]:
    """Return the files' paths and sizes, and the places among them of those that need no bytes."""
    initial = script.initial
    numbers = np.flatnonzero(initial.sizes >= 0)
    paths = [f"{folder}/{script.paths[number]}" for number in numbers.tolist()]
    for number, count in initial.unnamed.items():
        paths += (f"{folder}/{script.paths[number]}/dlio-listed-{entry}" for entry in range(count))
    sizes = np.zeros(len(paths), np.int64)
    sizes[: len(numbers)] = initial.sizes[numbers]
    return ListedPaths(paths), sizes, np.flatnonzero(~initial.is_opened[numbers] & (initial.sizes[numbers] > 0))


def make_files(
    backend: Backend, folder: str, script: Script, seed: int, cluster: Cluster, progress: Progress
) -> CacheResidency:
    """Make what the job found, wait until it is on the storage, and evict it. Every rank calls this."""
    cluster.first(lambda: _make_folders(folder, script, cluster))
    paths, sizes, hollow = _files_to_make(folder, script)
    filled = np.setdiff1d(np.arange(len(sizes)), hollow)
    mine = filled[cluster.rank :: cluster.size]
    small = mine[sizes[mine] <= _SMALL_FILE_BYTES]
    runs = (small[start : start + _SMALL_FILES_AT_ONCE] for start in range(0, len(small), _SMALL_FILES_AT_ONCE))
    with (
        closing(backend.write_engine(WriteOptions(), None)) as engine,
        progress.task("Making the files", max(1, script.initial.bytes), "bytes") as show,
        ThreadPool(_THREADS, "write") as pool,
    ):
        maker = _FileMaker(engine, paths, sizes, seed, cluster)

        def tick() -> None:
            show(maker.written_bytes * cluster.size)
            cluster.check()

        pool.for_each(maker.write_large, mine[sizes[mine] > _SMALL_FILE_BYTES].tolist(), tick, engine.stop)
        pool.for_each(maker.write_small, runs, tick, engine.stop)
        pool.for_each(maker.write_hollow, hollow[cluster.rank :: cluster.size].tolist(), tick, engine.stop)
        cluster.sync()  # A host's flush has to follow the writes of all its ranks.
        if cluster.is_host_leader:
            engine.flush(folder)
    cluster.sync()
    cached = filled[sizes[filled] > 0]
    if not len(cached):
        return CacheResidency()
    return backend.prepare_cache(
        paths.chosen(cached), sizes[cached], cluster, evicts=True, threads=_THREADS, engine_evicts=False
    )


def flush_writes(backend: Backend, folder: str, cluster: Cluster) -> float:
    """Return the seconds until what the replay left in the page cache is on the storage. Every rank calls this."""
    began = perf_counter()
    if cluster.is_host_leader:
        with closing(backend.write_engine(WriteOptions(), None)) as engine:
            engine.flush(folder)
    return perf_counter() - began
