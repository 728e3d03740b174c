"""Publishes folders on a file system. Each is written under a hidden name, and renamed when it is whole."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dlio.cluster import Cluster
from dlio.errors import DlioError, UsageError, failed
from dlio.meters.progress import log
from dlio.storage.file_system.folders import entries_below, make_folder
from dlio.storage.file_system.lock import open_locked
from dlio.storage.lock import LockedError
from dlio.storage.publisher import PARTIAL, Contents, FileVersion, FolderRules, Listing, Publisher

_ELECTION = ".dlio-leader-"
_ASIDE = ".dlio-removed"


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


def _version(entry: os.DirEntry[str]) -> FileVersion:
    status = entry.stat(follow_symlinks=False)
    return FileVersion(status.st_size if entry.is_file(follow_symlinks=False) else -1, str(status.st_mtime_ns))


class RenamingPublisher(Publisher):
    """Renames each folder into place, so that an earlier one of its name stays whole until its successor is."""

    renames = True

    def __init__(self, place: str, rules: FolderRules) -> None:
        super().__init__(place, rules)
        self._lock_path = self.path(f".dlio-{rules.what}.lock")
        self._lock: int | None = None
        self._begun: str | None = None
        self._aside: list[str] = []

    def _partial(self, name: str) -> str:
        return self.path(f".{name}{PARTIAL}")

    def _contents(self) -> list[str]:
        with _trying("list", self.place):
            return os.listdir(self.place) if os.path.isdir(self.place) else []

    def _leftovers(self) -> list[str]:
        leftover = re.compile(rf"\.{self.rules.names.pattern}({re.escape(PARTIAL)}|{re.escape(_ASIDE)})")
        return [self.path(name) for name in self._contents() if leftover.fullmatch(name)]

    def _head(self, path: str, length: int) -> bytes:
        with _trying("read", path), open(path, "rb", buffering=0) as file:
            return file.read(length)

    def names(self) -> list[str]:
        return sorted(filter(self.rules.names.fullmatch, self._contents()))

    def listing(self, name: str) -> Listing:
        path = self.path(name)
        if not os.path.lexists(path):
            return {}
        if os.path.islink(path) or not os.path.isdir(path):
            raise self.in_the_way(name)
        with _trying("list", path), os.scandir(path) as entries:
            return {entry.name: _version(entry) for entry in entries}

    def modified_at(self, name: str) -> float | None:
        with suppress(OSError):
            return os.stat(self.path(name)).st_mtime
        return None

    def leftover_bytes(self) -> int:
        return sum(entry.size for leftover in self._leftovers() for entry in entries_below(leftover))

    def _take_lock(self) -> None:
        try:
            self._lock = open_locked(self._lock_path, os.O_CREAT)
        except LockedError:
            raise UsageError(
                f"another run is writing {self.rules.what} in {self.place}. Wait for it, or use another folder."
            ) from None

    def claim(self, cluster: Cluster) -> None:
        """The same path may be one folder for all ranks, or one on each host. The first to make a file in it leads."""
        election = self.path(_ELECTION + cluster.first(lambda: os.urandom(8).hex()))
        try:
            with cluster.watchdog.doing(f"preparing {self.place}"), _trying("write in", self.place):
                for folder in make_folder(self.place):
                    if self.rules.durable:
                        _fsync_folder(folder.parent)
                with suppress(FileExistsError):
                    Path(election).touch(exist_ok=False)
                    self.leader = True
                    self._take_lock()
            self.shared = sum(cluster.gather(self.leader)) == 1
        finally:
            with suppress(OSError):
                if self.leader:
                    os.unlink(election)
        for path in self._leftovers() if self.leader else ():
            log.info("Removing %s, which an earlier run left unfinished.", path)
            self._aside.append(path)
        with self.watched(cluster, f"clearing {self.place}"):
            self.sweep()

    def probe(self) -> str | None:
        return None if self._lock is None else self._lock_path

    def begin(self, contents: Contents, earlier: Contents | None) -> None:
        with _trying("create", self._partial(contents.name)):
            os.mkdir(self._partial(contents.name))
        self._begun = contents.name

    def staged(self, name: str, file: str) -> str:
        return f"{self._partial(name)}/{file}"

    def has_begun(self, name: str) -> bool:
        return os.path.isdir(self._partial(name))

    def _put_aside(self, path: str, name: str) -> None:
        aside = self.path(f".{name}{_ASIDE}")
        with suppress(FileNotFoundError):
            os.rename(path, aside)
            self._aside.append(aside)

    def commit(self, contents: Contents) -> None:
        name = contents.name
        durable = self.rules.durable
        with _trying("write", self.path(name)):
            if contents.needs_record:
                with open(self.staged(name, self.rules.record), "xb") as record:
                    record.write(contents.encode())
                    record.flush()
                    if durable:
                        os.fsync(record.fileno())
            if durable:
                _fsync_folder(self._partial(name))
            self._put_aside(self.path(name), name)
            os.rename(self._partial(name), self.path(name))
            self._begun = None
            if durable:
                _fsync_folder(self.place)

    def remove(self, contents: Contents) -> None:
        with _trying("remove", self.path(contents.name)):
            self._put_aside(self.path(contents.name), contents.name)
        self.sweep()

    def sweep(self) -> None:
        while self._aside:
            folder = Path(self._aside.pop())
            with _trying("remove", str(folder)):
                for path in () if folder.is_symlink() else list(folder.glob("*")):
                    if not path.is_dir():  # Files go one by one, so that the watchdog times each.
                        path.unlink()
                        self._progress()
                shutil.rmtree(folder)

    def close(self) -> None:
        with suppress(OSError, DlioError):  # The next run clears what stays.
            self.sweep()
            if self._begun:  # It is renamed first, so that ranks which are still writing can add nothing to it.
                self._put_aside(self._partial(self._begun), self._begun)
                self.sweep()
        if self._lock is not None:
            with suppress(OSError):
                os.unlink(self._lock_path)
            os.close(self._lock)
            self._lock = None
