"""Checkpoints on a file system. Each is written under a hidden name, and renamed when it is whole."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from dlio._native import page_cache
from dlio._native.buffers import Pool
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.errors import DlioError, PeerRankError, UsageError, failed
from dlio.meters.mounts import IN_MEMORY
from dlio.meters.progress import log
from dlio.phases.checkpoint import no_model
from dlio.phases.checkpoint.files import REQUEST_BYTES, FileReading, FileWriting
from dlio.phases.checkpoint.heartbeat import Heartbeat
from dlio.phases.checkpoint.payload import Payload
from dlio.phases.checkpoint.record import RECORD, SIMPLE, CheckpointRecord
from dlio.phases.checkpoint.schedule import NAME
from dlio.phases.checkpoint.store import PARTIAL, SPAN_BYTES, CheckpointStore, Listing, Reading, Stamp
from dlio.results.io import _OWN_CACHE
from dlio.storage.folders import file_system_type, make_folder
from dlio.storage.sink import Sink
from dlio.workload import Workload

_LOCK = ".dlio-checkpoints.lock"
_ALLREDUCE = ".dlio-keeper-"
_ASIDE = ".dlio-removed"
LEFTOVER = re.compile(rf"\.{NAME.pattern}({re.escape(PARTIAL)}|{re.escape(_ASIDE)})")


@contextmanager
def _trying(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failed(action, path, error) from None


def _fsync_folder(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # some servers make names durable as they are made
            raise
    finally:
        os.close(descriptor)


def _stamp(entry: os.DirEntry[str]) -> Stamp:
    status = entry.stat(follow_symlinks=False)
    return Stamp(status.st_size if entry.is_file(follow_symlinks=False) else -1, str(status.st_mtime_ns))


class Folder(CheckpointStore):
    replaces_at_commit = True

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._keys = workload.checkpoint
        self._pool = Pool()
        self._lock: int | None = None
        self._begun: str | None = None
        self._aside: list[str] = []

    def _partial(self, name: str, *file: str) -> str:
        return self.path(f".{name}{PARTIAL}", *file)

    def _contents(self) -> list[str]:
        with _trying("list", self.place):
            return os.listdir(self.place) if os.path.isdir(self.place) else []

    def names(self) -> list[str]:
        return sorted(filter(NAME.fullmatch, self._contents()))

    def leftover_bytes(self) -> int:
        """Return the space that `claim` will free."""
        leftovers = map(self.path, filter(LEFTOVER.fullmatch, self._contents()))
        return sum(entry.size for leftover in leftovers for entry in self.store.entries(leftover))

    def listing(self, name: str) -> Listing:
        path = self.path(name)
        if not os.path.lexists(path):
            return {}
        if os.path.islink(path) or not os.path.isdir(path):
            raise self.in_the_way(name)
        with _trying("list", path), os.scandir(path) as entries:
            return {one.name: _stamp(one) for one in entries}

    def is_ours(self, record: CheckpointRecord, name: str, file: str, size: int) -> bool:
        return size >= 0 and super().is_ours(record, name, file, size)

    def record(self, name: str) -> CheckpointRecord | None:
        if record := super().record(name):
            return record
        # The four small files have no record: their names and their first line say what they are.
        with suppress(OSError):
            matches = filter(None, map(no_model.FILE_NAME.fullmatch, os.listdir(self.path(name))))
            if files := {match[0]: no_model.FILE_BYTES[match[1]] for match in matches}:
                return CheckpointRecord(
                    name, SIMPLE, self.workload.train.seed, True, os.stat(self.path(name)).st_mtime, files
                )
        return None

    def _take_lock(self) -> None:
        path = self.path(_LOCK)
        busy = UsageError(f"another run is writing checkpoints in {self.place}. Wait for it, or use another folder.")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.stat(path)  # its owner may have finished while we opened it
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some mounts have no locks
                os.close(descriptor)
                raise busy if isinstance(error, BlockingIOError | FileNotFoundError) else error from None
        self._lock = descriptor

    def claim(self, cluster: Cluster) -> None:
        """The same path may be one folder for all ranks, or one on each host. The first to make a file in it wins."""
        allreduce = self.path(_ALLREDUCE + cluster.first(lambda: os.urandom(8).hex()))
        try:
            with cluster.watchdog.doing(f"preparing {self.place}"), _trying("write in", self.place):
                for folder in make_folder(self.place):
                    if self._keys.fsync:
                        _fsync_folder(folder.parent)
                with suppress(FileExistsError):
                    Path(allreduce).touch(exist_ok=False)
                    self.leader = True
                    self._take_lock()
            self.shared = sum(cluster.gather(self.leader)) == 1
        finally:
            with suppress(OSError):
                if self.leader:
                    os.unlink(allreduce)
        for name in filter(LEFTOVER.fullmatch, self._contents()) if self.leader else ():
            log.info("Removing %s, which an earlier run left unfinished.", self.path(name))
            self._aside.append(self.path(name))
        with self.watched(cluster, f"clearing {self.place}"):
            self.sweep()

    def begin(self, record: CheckpointRecord, earlier: CheckpointRecord | None) -> None:
        with _trying("create", self._partial(record.name)):
            os.mkdir(self._partial(record.name))
        self._begun = record.name

    @contextmanager
    def _open(self, name: str, file: str, heartbeat: Heartbeat, *, existing: bool = False) -> Iterator[FileWriting]:
        try:
            sink = FileWriting(self._partial(name, file), heartbeat.moved, existing=existing)
        except DlioError as error:
            if not self.leader and not os.path.isdir(self._partial(name)):
                raise PeerRankError(f"{error} The rank that keeps its folder may have failed.") from None
            raise
        with sink:
            sink.path = self.path(name, file)  # for messages, which outlive the hidden name
            yield sink

    @contextmanager
    def writing(self, name: str, file: str, size: int, heartbeat: Heartbeat) -> Iterator[Sink]:
        with self._open(name, file, heartbeat) as sink:
            yield sink
            if self._keys.fsync:
                sink.fsync()

    def write(self, name: str, file: str, payload: Payload, size: int, heartbeat: Heartbeat) -> None:
        spans = range(0, size, SPAN_BYTES)
        keys = self._keys
        starts = iter(spans)
        threads = min(keys.write_threads, len(spans))

        def work(_: int) -> None:
            with self._open(name, file, heartbeat, existing=True) as sink:
                buffer = self._pool.take(REQUEST_BYTES)
                sink.write_spans(payload, starts, size, buffer, durable=keys.fsync, drop=keys.cache == "evict")

        with self._open(name, file, heartbeat) as sink:
            if len(spans) == 1:
                sink.write_spans(payload, starts, size, self._pool.take(REQUEST_BYTES), durable=False, drop=False)
            else:
                heartbeat.share(work, range(threads), threads, self.abort)
            if keys.fsync:
                sink.fsync()

    def _put_aside(self, path: str, name: str) -> None:
        aside = self.path(f".{name}{_ASIDE}")
        with suppress(FileNotFoundError):
            os.rename(path, aside)
            self._aside.append(aside)

    def commit(self, record: CheckpointRecord) -> None:
        name = record.name
        durable = self._keys.fsync
        if record.writer != SIMPLE:
            with Sink(self._partial(name, RECORD)) as sink:
                sink.write(record.encode())
                if durable:
                    sink.fsync()
        with _trying("write", self.path(name)):
            if durable:
                _fsync_folder(self._partial(name))
            self._put_aside(self.path(name), name)
            os.rename(self._partial(name), self.path(name))
            self._begun = None
            if durable:
                _fsync_folder(self.place)

    def remove(self, record: CheckpointRecord) -> None:
        with _trying("remove", self.path(record.name)):
            self._put_aside(self.path(record.name), record.name)
        self.sweep()

    def sweep(self) -> None:
        while self._aside:
            folder = Path(self._aside.pop())
            with _trying("remove", str(folder)):
                for path in () if folder.is_symlink() else list(folder.glob("*.pt")):
                    path.unlink()
                    self._alive()
                shutil.rmtree(folder)

    def reading(self, path: str, heartbeat: Heartbeat) -> Reading:
        return FileReading(path)

    def cool(self, sizes: dict[str, int]) -> None:
        if sizes:
            page_cache.evict(ListedPaths(list(sizes)), np.arange(len(sizes)))

    def cached_bytes(self, sizes: dict[str, int]) -> float | None:
        kind = file_system_type(self.place)
        if not sizes or kind in IN_MEMORY:
            return sum(sizes.values())
        shares = page_cache.residency(ListedPaths(list(sizes)), np.arange(len(sizes)))
        return None if kind in _OWN_CACHE or shares.min() < 0 else float((shares * list(sizes.values())).sum())

    def close(self) -> None:
        with suppress(OSError, DlioError):  # the next run clears what stays
            self.sweep()
            if self._begun:  # renamed first, so that ranks which are still writing can add nothing to it
                self._put_aside(self._partial(self._begun), self._begun)
                self.sweep()
        if self._lock is not None:
            with suppress(OSError):
                os.unlink(self.path(_LOCK))
            os.close(self._lock)
            self._lock = None
        self._pool.close()
