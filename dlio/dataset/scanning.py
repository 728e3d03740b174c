"""Asks a format where the samples of each file lie."""

import threading
from array import array
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dlio._native.columns import Ints
from dlio._native.delta_encoding import DeltaEncoder
from dlio._native.heap import release_freed
from dlio._native.meter import Meter
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.cluster.shared_arrays import from_first_rank
from dlio.errors import DamagedError, without_remedy
from dlio.formats import format_named
from dlio.formats.base import FileLayout, Layouts
from dlio.formats.codecs import Inflated
from dlio.formats.format import Format
from dlio.formats.packed import DeltaBuffers, DeltaEncodedList, merged
from dlio.formats.recipe import Recipe
from dlio.meters.progress import Progress
from dlio.storage.backend import Backend
from dlio.storage.engines.pread import calls_under_way
from dlio.storage.metered_file import MeteredFile
from dlio.threads import ThreadPool
from dlio.workload.keys.dataset import FORMATS, DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

if TYPE_CHECKING:
    from dlio.dataset.index_cache import Cached


class _Collected:
    """The layouts that one rank has, in the order in which they came. Any thread may add one."""

    def __init__(self) -> None:
        self._packer = DeltaEncoder()
        self._files = array("q")
        self._lock = threading.Lock()
        self.scanned = 0
        self.bytes_read = 0

    def add(self, file: int, layout: FileLayout, meter: Meter | None = None) -> None:
        with self._lock:
            self._packer.add(layout, layout.traits)
            self._files.append(file)
            if meter:
                self.scanned += 1
                self.bytes_read += meter.bytes_read

    def finish(self) -> tuple[DeltaBuffers, Ints]:
        """Return the layouts, and the file of each."""
        return DeltaBuffers.of(self._packer), np.frombuffer(self._files, np.int64)


def _may_be_cached(layout: FileLayout) -> bool:
    """A file's stamp does not change with the files that it links to, and the next run may not skip damage."""
    return not layout.linked_files and not layout.damage


class Scanner:
    """Scans files, shared out over ranks and threads."""

    def __init__(
        self, backend: Backend, settings: LoaderSettings, cluster: Cluster, progress: Progress, *, saves: bool
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._cluster = cluster
        self._progress = progress
        self._saves = saves
        self._skips = settings.reader.on_error == "skip"
        self.bytes_read = 0
        self.retries = 0  # of this rank alone
        self.warnings: list[str] = []

    def first_layout(
        self, form: Format, keys: DatasetKeys, paths: Paths, sizes: Ints, recipe: Recipe | None
    ) -> Layouts:
        """Return the layout of the first file alone."""
        collected = _Collected()
        self._scan(lambda source: form.scan(source, keys, recipe), paths, sizes, np.arange(1), collected)
        return DeltaEncodedList(self._cluster.first(lambda: collected.finish()[0]))

    def each(self, scan: Callable[[MeteredFile], FileLayout], paths: Paths, sizes: Ints, files: Ints) -> Layouts:
        """Return what `scan` makes of each of `files`, in their order, with no cache."""
        collected = _Collected()
        self._scan(scan, paths, sizes, files, collected)
        parts, scanned = collected.finish()
        order = np.argsort(files)
        return DeltaEncodedList(merged(self._cluster, parts, order[np.searchsorted(files, scanned, sorter=order)]))

    def layouts(
        self,
        name: str,
        keys: DatasetKeys,
        paths: Paths,
        sizes: Ints,
        recipe: Recipe | None,
        stamps_of: Callable[[], Ints],
    ) -> Layouts:
        """Return the layout of every file: from the cache, unless it has changed. Only rank 0 calls `stamps_of`."""
        from dlio.dataset.index_cache import Cached, IndexCache

        cluster = self._cluster
        collected = _Collected()
        cache = None
        whole = None
        stamps = np.arange(0 if cluster.rank else len(paths))
        missing = stamps
        if cluster.rank == 0 and keys.index_cache and name in FORMATS:
            cache = IndexCache(self._backend, keys, name, generated=bool(recipe), skips=self._skips)
            stamps = stamps_of()
            whole, missing = self._recall(cache.load(), stamps, collected)
        if cluster.first(lambda: whole is not None):
            return DeltaEncodedList(self._from_first_rank(whole or collected.finish()[0]), cluster)
        missing = from_first_rank(cluster, missing)
        release_freed()
        self._scan(partial(self._scan_or_skip, format_named(name), keys, recipe), paths, sizes, missing, collected)
        changed = len(missing) > 0
        del missing
        release_freed()
        parts = merged(cluster, *collected.finish())
        del collected
        release_freed()
        layouts: Layouts = DeltaEncodedList(parts, cluster)
        if cache and not all(map(_may_be_cached, layouts.kinds)):
            stamps = np.where(list(map(_may_be_cached, layouts)), stamps, 0)
        saves = self._saves and changed
        self.warnings += cluster.first(lambda: cache.save(Cached(parts, stamps)) if cache and saves else [])
        return layouts

    def _scan_or_skip(self, form: Format, keys: DatasetKeys, recipe: Recipe | None, source: MeteredFile) -> FileLayout:
        if not self._skips:
            return form.scan(source, keys, recipe)
        try:
            layout = form.scan(source, keys, recipe)
            # The samples of a compressed stream cannot be skipped one by one, so its damage must be found now.
            if layout.stream and layout.count > 1 and source.meter.bytes_read < source.size:
                Inflated(source, layout.stream).check_rest()
            return layout
        except DamagedError as error:
            return FileLayout(0, damage=without_remedy(error), passed_over_bytes=source.size)

    def _from_first_rank(self, parts: DeltaBuffers) -> DeltaBuffers:
        cluster = self._cluster
        data, kinds, starts = (from_first_rank(cluster, values) for values in (parts.data, parts.kinds, parts.starts))
        return DeltaBuffers(data, cluster.first(lambda: parts.skeletons), kinds, starts)

    def _recall(self, cached: "Cached | None", stamps: Ints, collected: _Collected) -> tuple[DeltaBuffers | None, Ints]:
        """Return the cached layouts if nothing has changed. Or else collect those that hold, and return the rest."""
        if cached is None:
            return None, np.arange(len(stamps))
        if stamps.all() and np.array_equal(cached.stamps, stamps):
            return cached.parts, np.arange(0)
        layouts: Layouts = DeltaEncodedList(cached.parts)
        numbers = cached.numbers_of(stamps)
        for file, number in enumerate(numbers):
            if number >= 0:
                collected.add(file, layouts[number])
                self._cluster.check()
        return None, np.flatnonzero(numbers < 0)

    def _scan(
        self, scan: Callable[[MeteredFile], FileLayout], paths: Paths, sizes: Ints, files: Ints, collected: _Collected
    ) -> None:
        cluster = self._cluster
        mine = files[cluster.rank :: cluster.size]
        opener = self._backend.file_opener(paths, self._settings.reader.transfer_size)
        meters: dict[int, Meter] = {}

        def scan_file(file: int) -> None:
            meter = Meter()
            meters[file] = meter
            try:
                with (
                    cluster.watchdog.doing(f"indexing {paths[file]}") as progress,  # HDF5 can loop on a corrupt file
                    opener.open(file, int(sizes[file]), meter, progress) as source,
                    source.watched(),
                ):
                    layout = scan(source)
            finally:
                opener.close_files(np.array([file]))
                del meters[file]
            collected.add(file, layout, meter)

        watching = cluster.watchdog.watching(lambda: calls_under_way(paths, map(Meter.waiting, list(meters.values()))))
        with watching, self._progress.task("Indexing", len(mine), "files") as show:

            def tick() -> None:
                show(collected.scanned)
                cluster.check()

            threads = min(self._settings.reader.read_threads, len(mine))
            with ThreadPool(threads, "index") as pool:
                pool.for_each(scan_file, map(int, mine), tick, opener.stop)
        opener.close()  # not after a failure, when a thread may be stuck in a read
        self.retries += opener.retries
        self.bytes_read += sum(cluster.gather(collected.bytes_read))
