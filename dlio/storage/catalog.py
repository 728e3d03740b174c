"""What discovery asks of a store: a dataset's files by the million, with no Python object kept for each."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import ListedPaths, PathPacker, Paths
from dlio.cluster import Cluster
from dlio.storage.entries import SmallFile

FILES_AT_ONCE = 1 << 12  # A pass over all files takes them in runs of this many, so that memory stays flat.

# The flags of a file that was found.
LINKED = 1  # It may be met by another path too.
IRREGULAR = 2  # It is a pipe, a device, or a link that leads nowhere.


class FoundFiles(NamedTuple):
    """Files in the order in which they were met."""

    paths: ListedPaths
    flags: Bytes
    listed: Ints | None = None  # A row of sizes and one of fingerprints, where the listing gave them.


class FileStats(NamedTuple):
    """A number of each kind for each file."""

    sizes: Ints
    fingerprints: Ints  # A reader compares these with the files that it opens.
    stamps: Ints  # One changes when its file or a companion does. It is 0 where that cannot be relied on.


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
        """Return the files that a glob matches and those below the folders that it does, or None if there are none."""

    @abstractmethod
    def reading(self, found: FoundFiles, file: int) -> AbstractContextManager[Any]:
        """Open a file that was found, to tell its format."""

    def identities(self, found: FoundFiles, files: Ints) -> Ints:
        """Return a number for each of `files`, which is the same for all paths to one file."""
        return files

    @abstractmethod
    def stats(self, found: FoundFiles, files: Ints, companions: Sequence[str]) -> FileStats:
        """Describe `files`. `companions` are the suffixes of the files that lie beside each."""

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
