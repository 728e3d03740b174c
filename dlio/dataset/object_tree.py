"""What discovery asks of a bucket."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio._native.reads import Meter
from dlio.dataset.manifest import Manifest
from dlio.dataset.trees import FileStats, FoundFiles, Tree, mixed
from dlio.storage.store import Entry, open_bucket
from dlio.storage.versions import tag_number
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

if TYPE_CHECKING:
    from dlio.storage.s3.bucket import Bucket


def is_hidden(path: str, folder: str) -> bool:
    """Return whether an object lies in a hidden folder below `folder`."""
    return "/." in path[len(folder) : path.rfind("/")]


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Return whether a glob matches a path or a folder above it. As in a shell, no wildcard matches a leading dot."""
    if not pattern:
        return not any(name.startswith(".") for name in names[:-1])
    if not names or (names[0].startswith(".") and not pattern[0].startswith(".") and pattern[0] != "**"):
        return False
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or (not names[0].startswith(".") and _matches(names[1:], pattern))
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


class ObjectTree(Tree):
    """A bucket, whose folders are the beginnings of its keys. An object's fingerprint stands for its ETag."""

    def __init__(self, bucket: "Bucket", place: str, check: Callable[[], None]) -> None:
        super().__init__(check)
        self.store = bucket
        self._bucket = self.store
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
        from dlio.storage.s3.bucket import RefusedError

        try:
            return self._noted(entry for entry in self._bucket.entries(folder) if not is_hidden(entry.path, folder))
        except RefusedError as error:
            if error.denied and self.exists(self._place):  # one object is read with no right but to get it
                return None
            raise

    def exists(self, path: str) -> bool:
        return self.single(path) is not None

    def single(self, path: str) -> FoundFiles | None:
        return self._noted(filter(None, [self._bucket.entry(path, optional=True)]))

    def matching(self, pattern: str) -> FoundFiles | None:
        fixed = pattern[: min(pattern.find(mark) for mark in "*?[" if mark in pattern)]
        parts = pattern.split("/")
        return self._noted(one for one in self._bucket.starting_with(fixed) if _matches(one.path.split("/"), parts))

    def homes(self, folder: str, split: str) -> list[str]:
        home = folder.rpartition(f"/{split}/")[0]
        return [home] if f"{home}/".startswith(self._bucket.root) else []

    @contextmanager
    def reading(self, found: FoundFiles, file: int) -> Iterator[Any]:
        from dlio.storage.s3.sources import ScannedObject

        assert found.listed is not None
        size = int(found.listed[0, file])
        with ScannedObject(self._bucket, found.paths[file], size, Meter()) as source, source.watched():
            yield source

    def stats(self, found: FoundFiles, files: Ints, companions: Sequence[str]) -> FileStats:
        """An object has no stamp if it, or a companion, was not listed with an ETag."""
        assert found.listed is not None
        sizes = found.listed[0, files]
        tags = found.listed[1, files]
        stamps = mixed(sizes, tags) * (tags != 0)
        if companions:
            names = np.fromiter(map(hash, found.paths), np.int64)
            order = np.argsort(names)
        for suffix in companions:
            wanted = np.fromiter((hash(found.paths[file] + suffix) for file in files), np.int64)
            places = order.take(np.searchsorted(names, wanted, sorter=order), mode="clip")
            beside = found.listed[1, places] * (names[places] == wanted)
            stamps = mixed(stamps, beside) * ((stamps != 0) & (beside != 0))
        return FileStats(sizes, tags, stamps)

    def generated_stamps(self, paths: Paths, manifest: Manifest, companions: Sequence[str]) -> Ints:
        """A generated dataset is not listed, and is the same for as long as its manifest is."""
        version = tag_number(f"{self._bucket.access.server} {manifest.version}")
        stamps: Ints = mixed(np.full(len(paths), version), np.arange(len(paths))) * bool(manifest.version)
        return stamps


@contextmanager
def tree_of(workload: Workload, check: Callable[[], None]) -> Iterator[Tree]:
    """Yield the place that holds a workload's dataset."""
    if not on_s3(place := workload.dataset.data_folder):
        yield Tree(check)
        return
    with closing(open_bucket(place, workload)) as bucket:
        yield ObjectTree(bucket, place, check)
