"""Finds and describes a dataset's files on a file system."""

import glob
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths, Paths
from dlio.cluster import Cluster
from dlio.cluster.shared_arrays import computed
from dlio.errors import failed
from dlio.meters.mounts import most_small_bytes
from dlio.storage.catalog import (
    IRREGULAR,
    Catalog,
    FileStats,
    FolderFiles,
    FoundFiles,
    each_once,
    hash_rows,
    refuse_missing,
    runs_of,
)
from dlio.storage.entries import SmallFile
from dlio.storage.file_system.describing import describe, described, stamps_of
from dlio.storage.file_system.walking import flags_of, walk_folder, walk_glob
from dlio.storage.glob_pattern import expand_braces, refuse_unmatched

_FILES_COMPARED = 8  # So many tell whether a host sees the same files as rank 0.


def _files_of(pattern: str) -> Iterator[FolderFiles]:
    """Yield the files of a pattern that has no braces, and perhaps no wildcard."""
    if glob.has_magic(pattern):
        yield from walk_glob(pattern)
    elif os.path.isdir(pattern):
        yield from walk_folder(pattern)
    elif os.path.exists(pattern):
        yield FolderFiles.of("", [(pattern, flags_of(pattern))])


class FileSystemCatalog(Catalog):
    """Lists folders and stats files. A file's fingerprint comes from its size and its times."""

    _most_small_bytes: int | None = None

    def below(self, folder: str) -> FoundFiles | None:
        return described(walk_folder(folder), self.check) if os.path.isdir(folder) else None

    def single(self, path: str) -> FoundFiles | None:
        return self._collected([(path, 0 if os.path.isfile(path) else IRREGULAR)]) if os.path.exists(path) else None

    def matching(self, pattern: str) -> FoundFiles | None:
        patterns = expand_braces(pattern)
        matched = set()

        def files() -> Iterator[FolderFiles]:
            for one in patterns:
                for some in _files_of(one):
                    matched.add(one)
                    yield some

        found = described(files(), self.check)
        if not matched:
            return None
        refuse_unmatched(pattern, patterns, matched)
        return each_once(found) if len(patterns) > 1 else found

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
        refuse_missing(paths, files, rows[0])
        return rows

    def identities(self, found: FoundFiles, files: Ints) -> Ints:
        identities = np.empty(len(files), np.int64)
        for run in runs_of(len(files)):
            *_, inodes, devices = self._rows(found.paths, files[run])
            identities[run] = hash_rows(inodes, devices)
        return identities

    def stats(self, found: FoundFiles, files: Ints) -> FileStats:
        if found.listed is None:
            return describe(found.paths, files)
        is_every_file = len(files) == len(found.paths) and (files[1:] > files[:-1]).all()
        return FileStats(*(found.listed if is_every_file else found.listed[:, files]))

    def _run_stamps(self, paths: Paths, files: Ints, companions: Sequence[str]) -> Ints:
        asked_ns = time.time_ns()
        rows = self._rows(paths, files)
        stamps = stamps_of(rows, asked_ns)
        for suffix in companions:
            others = ListedPaths(paths[file] + suffix for file in files)
            beside = stamps_of(others.stat(np.arange(len(files))), asked_ns)
            stamps = np.where((stamps != 0) & (beside != 0), hash_rows(stamps, beside), 0)
        return stamps

    def generated_stamps(self, paths: Paths, manifest: SmallFile, companions: Sequence[str]) -> Ints:
        stamps = np.empty(len(paths), np.int64)
        for run in runs_of(len(paths)):
            stamps[run] = self._run_stamps(paths, run, companions)
        return stamps

    def sizes_worth_checking(self, paths: Paths, files: Ints, expected: Ints) -> tuple[Ints, Ints]:
        """Small files on a network mount are left alone, since its client may fetch one whole for a stat."""
        if self._most_small_bytes is None:
            self._most_small_bytes = most_small_bytes(os.path.dirname(paths[0]))
        files = files[expected > (self._most_small_bytes or -1)]
        sizes = paths.sizes(files)
        refuse_missing(paths, files, sizes)
        return files, sizes

    def expect_generated(
        self, paths: Paths, sizes: Ints, manifest: SmallFile, written_last: Sequence[str], cluster: Cluster
    ) -> None:
        newest_ns = max(cluster.gather(time.time_ns()))  # On Lustre and GPFS, the host that writes a file stamps it.
        for path in written_last:  # A server's clock may be ahead of every host's.
            with suppress(OSError):
                newest_ns = max(newest_ns, os.stat(path).st_ctime_ns)
        paths.expect_sizes(sizes, newest_ns)

    def expect_listed(self, paths: Paths, sizes: Ints, fingerprints: Ints, cluster: Cluster) -> None:
        """A host with a copy of its own has other inodes and times than rank 0, so it looks for itself."""
        unlike = False
        if cluster.rank and cluster.is_host_leader:
            files = np.linspace(0, len(paths) - 1, _FILES_COMPARED).astype(np.int64)
            unlike = bool((paths.stat(files)[1] != fingerprints[files]).any())
        unlike_by_rank = cluster.gather(unlike)
        has_own_copy = unlike_by_rank[cluster.neighbours[0]]

        def on_this_host() -> Ints:
            if not has_own_copy:
                return np.arange(0)
            own = np.empty(len(paths), np.int64)
            for run in runs_of(len(paths)):
                cluster.check()
                own_sizes, own[run], *_ = paths.stat(run)
                # A file that is missing or has another size here keeps rank 0's fingerprint, and is an error to read.
                own[run] = np.where(own_sizes == sizes[run], own[run], fingerprints[run])
            return own

        own = computed(cluster, on_this_host) if any(unlike_by_rank) else fingerprints
        paths.expect_fingerprints(own if has_own_copy else fingerprints)
