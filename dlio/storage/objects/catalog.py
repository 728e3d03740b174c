"""Finds and describes a dataset's objects."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio._native.reads import Meter
from dlio.cluster import Cluster
from dlio.storage.catalog import Catalog, FileStats, FoundFiles, hash_rows
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.glob_pattern import GlobPattern
from dlio.storage.objects.client import ObjectClient, RefusedError
from dlio.storage.objects.files import ScannedObject
from dlio.storage.objects.versions import ExpectedVersions, tag_number


def is_hidden(path: str, folder: str) -> bool:
    """Return whether an object lies in a hidden folder below `folder`."""
    return "/." in path[len(folder) : path.rfind("/")]


class ObjectCatalog(Catalog):
    """A bucket's folders are the beginnings of its keys. An object's fingerprint stands for its ETag."""

    def __init__(self, client: ObjectClient, place: str, check: Callable[[], None]) -> None:
        super().__init__(check)
        self._client = client
        self._place = place

    def _noted(self, entries: Iterable[Entry]) -> FoundFiles | None:
        figures = array("q")

        def paths() -> Iterator[tuple[str, int]]:
            for entry in entries:
                figures.extend((entry.size, tag_number(entry.tag)))
                yield entry.path, 0

        found = self._collected(paths())
        return found._replace(listed=np.frombuffer(figures, np.int64).reshape(-1, 2).T) if figures else None

    def below(self, folder: str) -> FoundFiles | None:
        try:
            return self._noted(entry for entry in self._client.entries(folder) if not is_hidden(entry.path, folder))
        except RefusedError as error:
            if error.denied and self.exists(self._place):  # Keys that may not list can read one object.
                return None
            raise

    def single(self, path: str) -> FoundFiles | None:
        return self._noted(filter(None, [self._client.entry(path, optional=True)]))

    def matching(self, pattern: str) -> FoundFiles | None:
        fixed = pattern[: min(pattern.find(mark) for mark in "*?[" if mark in pattern)]
        glob = GlobPattern(pattern.split("/"))
        listed = self._client.starting_with(fixed)
        return self._noted(entry for entry in listed if glob.takes_path(entry.path.split("/")))

    @contextmanager
    def reading(self, found: FoundFiles, file: int) -> Iterator[Any]:
        assert found.listed is not None
        size = int(found.listed[0, file])
        with ScannedObject(self._client, found.paths[file], size, Meter()) as source, source.watched():
            yield source

    def stats(self, found: FoundFiles, files: Ints, companions: Sequence[str]) -> FileStats:
        """An object has no stamp if it, or a companion, was not listed with an ETag."""
        assert found.listed is not None
        sizes = found.listed[0, files]
        tags = found.listed[1, files]
        stamps = np.where(tags != 0, hash_rows(sizes, tags), 0)
        if companions:
            names = np.fromiter(map(hash, found.paths), np.int64)
            order = np.argsort(names)
        for suffix in companions:
            wanted = np.fromiter((hash(found.paths[file] + suffix) for file in files), np.int64)
            places = order.take(np.searchsorted(names, wanted, sorter=order), mode="clip")
            beside = np.where(names[places] == wanted, found.listed[1, places], 0)
            stamps = np.where((stamps != 0) & (beside != 0), hash_rows(stamps, beside), 0)
        return FileStats(sizes, tags, stamps)

    def generated_stamps(self, paths: Paths, manifest: SmallFile, companions: Sequence[str]) -> Ints:
        """A generated dataset is not listed, and is the same for as long as its manifest is."""
        if not manifest.version:
            return np.zeros(len(paths), np.int64)
        version = tag_number(f"{self._client.endpoint()} {manifest.version}")
        return hash_rows(np.full(len(paths), version), np.arange(len(paths)))

    def sizes_worth_checking(self, paths: Paths, files: Ints, expected: Ints) -> tuple[Ints, Ints]:
        """None is, since the answer to each GET gives its object's size."""
        return files[:0], expected[:0]

    def expect_generated(
        self, paths: Paths, sizes: Ints, manifest: SmallFile, written_last: Sequence[str], cluster: Cluster
    ) -> None:
        paths.objects = ExpectedVersions(sizes, newest=manifest.read_at)

    def expect_listed(self, paths: Paths, sizes: Ints, fingerprints: Ints, cluster: Cluster) -> None:
        paths.objects = ExpectedVersions(sizes, fingerprints)
