"""What discovery asks of the file system that holds a dataset."""

import os
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import ListedPaths, PathPacker, Paths
from dlio.dataset.manifest import FILES_AT_ONCE, Manifest
from dlio.dataset.walking import IRREGULAR, walk_folder, walk_glob
from dlio.errors import failed
from dlio.storage.store import Files, Store


class FoundFiles(NamedTuple):
    """Files in the order in which they were met, and their flags from `dlio.dataset.walking`."""

    paths: ListedPaths
    flags: Bytes
    listed: Ints | None = None  # rows of sizes and fingerprints, where a listing gives them


class FileStats(NamedTuple):
    sizes: Ints
    fingerprints: Ints  # which a reader compares with the file that it has opened
    stamps: Ints  # which change when a file or a companion does, or are 0 where that cannot be relied on


def files_under(folder: str | Path) -> Iterator[str]:
    """Yield every file below a folder, through links, but not in hidden folders."""
    return (path for path, _ in walk_folder(folder))


def runs_of(count: int) -> Iterator[Ints]:
    """Yield the numbers below `count`, some thousands at a time."""
    for first in range(0, count, FILES_AT_ONCE):
        yield np.arange(first, min(first + FILES_AT_ONCE, count))


def mixed(*columns: Ints) -> Ints:
    """Return a 64-bit hash of each row of the columns."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += column.view(np.uint64) + np.uint64(1)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            state ^= state >> np.uint64(30)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state.view(np.int64)


def _stamps(rows: Ints, asked_ns: int) -> Ints:
    """A file that has only just changed could change again without its times doing so, since they move in ticks."""
    sizes, fingerprints, changed_ns, inodes, _ = rows
    tick_ns = np.where(changed_ns % 10**9, 20_000_000, 2 * 10**9)
    stamps: Ints = mixed(fingerprints, changed_ns, inodes) * ((sizes >= 0) & (asked_ns - changed_ns > tick_ns))
    return stamps


class Tree:
    """A file system. Long work calls `check` now and then, which may raise."""

    store: Store = Files()

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        self.check = check

    def _collected(self, files: Iterable[tuple[str, int]]) -> FoundFiles:
        packer = PathPacker()
        flags = array("B")
        for path, flag in files:
            packer.add(path)
            flags.append(flag)
            if len(flags) % FILES_AT_ONCE == 0:
                self.check()
        return FoundFiles(packer.finish(), np.frombuffer(flags, np.uint8))

    def below(self, folder: str) -> FoundFiles | None:
        """Return the files below a folder, or None if there is no such folder."""
        return self._collected(walk_folder(folder)) if os.path.isdir(folder) else None

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def single(self, path: str) -> FoundFiles | None:
        """Return the file of this name, or None if there is none."""
        return self._collected([(path, 0 if os.path.isfile(path) else IRREGULAR)]) if self.exists(path) else None

    def matching(self, pattern: str) -> FoundFiles | None:
        """Return the files that a glob matches and those below the folders that it does, or None if there are none."""
        found = self._collected(walk_glob(pattern))
        return found if len(found.paths) else None

    def homes(self, folder: str, split: str) -> list[str]:
        """Return the places in which the files of a folder may have been generated."""
        parent = os.path.dirname(os.path.abspath(folder))
        return [parent, os.path.dirname(parent)]

    @contextmanager
    def reading(self, found: FoundFiles, file: int) -> Iterator[Any]:
        try:
            with open(found.paths[file], "rb") as opened:
                yield opened
        except OSError as error:
            raise failed("read", found.paths[file], error) from None

    def _rows(self, paths: Paths, files: Ints) -> Ints:
        self.check()
        rows = paths.stat(files)
        for place in np.flatnonzero(rows[0] < 0)[:1].tolist():
            code = -int(rows[0, place])
            raise failed("find", paths[files[place]], OSError(code, os.strerror(code)))
        return rows

    def identities(self, found: FoundFiles, files: Ints) -> Ints:
        """Return a number for each of `files`, which is the same for all paths to one file."""
        identities = np.empty(len(files), np.int64)
        for run in runs_of(len(files)):
            *_, inodes, devices = self._rows(found.paths, files[run])
            identities[run] = mixed(inodes, devices)
        return identities

    def _run_stats(self, paths: Paths, files: Ints, companions: Sequence[str]) -> FileStats:
        asked_ns = time.time_ns()
        rows = self._rows(paths, files)
        stamps = _stamps(rows, asked_ns)
        for suffix in companions:
            others = ListedPaths(paths[file] + suffix for file in files)
            beside = _stamps(others.stat(np.arange(len(files))), asked_ns)
            stamps = mixed(stamps, beside) * ((stamps != 0) & (beside != 0))
        return FileStats(rows[0], rows[1], stamps)

    def stats(self, found: FoundFiles, files: Ints, companions: Sequence[str]) -> FileStats:
        """Look at each of `files` once. `companions` are the suffixes of the files that lie beside each."""
        stats = FileStats(*(np.empty(len(files), np.int64) for _ in FileStats._fields))
        for run in runs_of(len(files)):
            for column, values in zip(stats, self._run_stats(found.paths, files[run], companions), strict=True):
                column[run] = values
        return stats

    def generated_stamps(self, paths: Paths, manifest: Manifest, companions: Sequence[str]) -> Ints:
        stamps = np.empty(len(paths), np.int64)
        for run in runs_of(len(paths)):
            stamps[run] = self._run_stats(paths, run, companions).stamps
        return stamps
