"""What discovery asks of a store: a dataset's files by the million, with no Python object kept for each."""

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from dlio._native import folders
from dlio._native.columns import Bytes, Ints
from dlio._native.names import grouped
from dlio._native.paths import ListedPaths, PathPacker, Paths
from dlio.cluster import Cluster
from dlio.errors import failed
from dlio.storage.entries import SmallFile

FILES_AT_ONCE = 1 << 12  # A pass over all files takes them in runs of this many, so that memory stays flat.

# The flags of a file that was found.
LINKED = folders.LINKED  # It may be met by another path too.
IRREGULAR = folders.IRREGULAR  # It is a pipe, a device, or a link that leads nowhere.


class FoundFiles(NamedTuple):
    """Files in the order in which they were met."""

    paths: ListedPaths
    flags: Bytes
    listed: Ints | None = None  # Where the listing gave them: rows of sizes, of fingerprints and perhaps of stamps.


class FileStats(NamedTuple):
    """A number of each kind for each file."""

    sizes: Ints
    fingerprints: Ints  # A reader compares these with the files that it opens.
    stamps: Ints  # One changes when its file or a companion does. It is 0 where that cannot be relied on.


class FolderFiles(NamedTuple):
    """Some files of one folder, with no Python object for each."""

    prefix: str  # of their paths
    names: bytes  # each ended by a NUL
    flags: bytes

    @classmethod
    def of(cls, prefix: str, entries: Sequence[tuple[str, int]]) -> "FolderFiles":
        names = "".join([f"{name}\0" for name, _ in entries])
        return cls(prefix, os.fsencode(names), bytes([flags for _, flags in entries]))

    def entries(self) -> Iterator[tuple[str, int]]:
        """Return each file's name and flags."""
        return zip(os.fsdecode(self.names).split("\0")[:-1], self.flags, strict=True)

    def paths(self) -> list[str]:
        return [self.prefix + name for name, _ in self.entries()]


def folders_of(paths: Paths) -> Iterator[str]:
    """Yield the folders of the paths, each with its final slash. Among thousands, one may come more than once."""
    for file in grouped(paths, by_name=False)[0]:
        path = paths[file]
        yield path[: path.rfind("/") + 1]


def refuse_missing(paths: Paths, files: Ints, sizes: Ints) -> None:
    """Raise for the first file that is missing. The native calls give a negated errno in place of its size."""
    for place in np.flatnonzero(sizes < 0)[:1].tolist():
        code = -int(sizes[place])
        raise failed("find", paths[files[place]], OSError(code, os.strerror(code)))


def each_once(found: FoundFiles) -> FoundFiles:
    """Leave out the paths that came before, as they do where several patterns match one file."""
    firsts = np.sort(np.unique(np.fromiter(map(hash, found.paths), np.int64), return_index=True)[1])
    listed = None if found.listed is None else found.listed[:, firsts]
    return FoundFiles(found.paths.chosen(firsts), found.flags[firsts], listed)


def runs_of(count: int) -> Iterator[Ints]:
    """Yield the numbers below `count`, some thousands at a time."""
    for first in range(0, count, FILES_AT_ONCE):
        yield np.arange(first, min(first + FILES_AT_ONCE, count))


def hash_rows(*columns: Ints) -> Ints:
    """Return a 64-bit hash of each row of the columns."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += column.view(np.uint64) + np.uint64(1)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            state ^= state >> np.uint64(30)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state.view(np.int64)


class Catalog(ABC):
    """Finds files and describes them. Long work calls `check` now and then, which may raise."""

    def __init__(self, check: Callable[[], None]) -> None:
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

    @abstractmethod
    def below(self, folder: str) -> FoundFiles | None:
        """Return the files below a folder, or None if there is no such folder."""

    @abstractmethod
    def single(self, path: str) -> FoundFiles | None:
        """Return the file of this name, or None if there is none."""

    def exists(self, path: str) -> bool:
        return self.single(path) is not None

    @abstractmethod
    def matching(self, pattern: str) -> FoundFiles | None:
        """Return the files that a pattern matches and those below the folders that it does, or None if there are none.

        A name that its braces spell out must be there.
        """

    @abstractmethod
    def reading(self, found: FoundFiles, file: int) -> AbstractContextManager[Any]:
        """Open a file that was found, to tell its format."""

    def identities(self, found: FoundFiles, files: Ints) -> Ints:
        """Return a number for each of `files`, which is the same for all paths to one file."""
        return files

    @abstractmethod
    def stats(self, found: FoundFiles, files: Ints) -> FileStats:
        """Describe `files`. One that cannot be found has a negated errno for its size."""

    @abstractmethod
    def generated_stamps(self, paths: Paths, manifest: SmallFile, companions: Sequence[str]) -> Ints:
        """Return the stamps of a generated dataset, which is never listed."""

    @abstractmethod
    def sizes_worth_checking(self, paths: Paths, files: Ints, expected: Ints) -> tuple[Ints, Ints]:
        """Return those of `files` that can be looked at before a run, and their sizes. Refuse one that is missing.

        The others are checked as they are read.
        """

    @abstractmethod
    def expect_generated(
        self, paths: Paths, sizes: Ints, manifest: SmallFile, written_last: Sequence[str], cluster: Cluster
    ) -> None:
        """Make readers of `paths` refuse a file that lacks its size, or that changes from now on.

        `written_last` are paths that are at least as new as all of the files. Every rank calls this.
        """

    @abstractmethod
    def expect_listed(self, paths: Paths, sizes: Ints, fingerprints: Ints, cluster: Cluster) -> None:
        """Make readers of `paths` refuse a file that is not the one that rank 0 found. Every rank calls this."""
