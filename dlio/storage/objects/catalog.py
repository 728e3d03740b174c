"""Finds and describes a dataset's objects."""

import glob
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from dlio._native.columns import Ints
from dlio._native.meter import Meter
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.storage.catalog import Catalog, FileStats, FoundFiles, each_once, hash_rows
from dlio.storage.entries import Entry, SmallFile
from dlio.storage.glob_pattern import GlobPattern, expand_braces, refuse_unmatched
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

    def _named(self, names: set[str], matched: set[str]) -> Iterator[Entry]:
        """Yield the objects of these names, and those below the folders of these names, from one listing."""
        start = os.path.commonprefix(list(names))  # noqa: RUF071 (a listing may begin inside a name)
        for entry in self._client.starting_with(start):
            path = entry.path
            ends = (end for slash in re.finditer("/", path) for end in slash.span())
            for name in names.intersection([path, *(path[:end] for end in ends)]):
                if name == path or not is_hidden(path, name.rstrip("/")):
                    matched.add(name)
                    yield entry

    def _globbed(self, pattern: str, matched: set[str]) -> Iterator[Entry]:
        fixed = pattern[: min(pattern.find(mark) for mark in "*?[" if mark in pattern)]
        parts = GlobPattern(pattern.split("/"))
        for entry in self._client.starting_with(fixed):
            if parts.takes_path(entry.path.split("/")):
                matched.add(pattern)
                yield entry

    def matching(self, pattern: str) -> FoundFiles | None:
        patterns = expand_braces(pattern)
        matched = set[str]()
        listings = [self._globbed(one, matched) for one in patterns if glob.has_magic(one)]
        if names := {one for one in patterns if not glob.has_magic(one)}:
            listings.append(self._named(names, matched))
        found = self._noted(chain.from_iterable(listings))
        if found is None:
            return None
        refuse_unmatched(pattern, patterns, matched)
        return each_once(found) if len(patterns) > 1 else found

    @contextmanager
    def reading(self, found: FoundFiles, file: int) -> Iterator[Any]:
        assert found.listed is not None
        size = int(found.listed[0, file])
        with ScannedObject(self._client, found.paths[file], size, Meter()) as source, source.watched():
            yield source

    def stats(self, found: FoundFiles, files: Ints) -> FileStats:
        """An object has no stamp if it was not listed with an ETag."""
        assert found.listed is not None
        sizes = found.listed[0, files]
        tags = found.listed[1, files]
        stamps = np.where(tags != 0, hash_rows(sizes, tags), 0)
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
