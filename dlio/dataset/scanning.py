"""Asks a format where the samples of each file lie."""

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio._native.reads import Meter
from dlio.cluster import Cluster
from dlio.dataset.index_cache import IndexCache
from dlio.dataset.trees import Tree
from dlio.formats import NAME_PATTERNS, format_named
from dlio.formats.base import Format, Layout
from dlio.formats.recipe import Recipe
from dlio.metrics.progress import Progress
from dlio.storage.engine import calls_under_way
from dlio.storage.readers import open_reader
from dlio.storage.workers import in_threads
from dlio.workload import Workload


class Scanner:
    """Scans files, shared out over ranks and threads."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress, tree: Tree, *, saves: bool) -> None:
        self._workload, self._cluster, self._progress, self._saves = workload, cluster, progress, saves
        self._tree, self.bytes_read = tree, 0
        self.retries = 0  # of this rank alone
        self.warnings: list[str] = []

    def layouts(self, name: str, paths: Paths, sizes: Ints, recipe: Recipe | None) -> list[Layout]:
        """Return the layout of every file: from the cache, unless it has changed."""
        cluster, cache = self._cluster, None
        if cluster.rank == 0 and self._workload.dataset.index_cache and name in NAME_PATTERNS:
            cache = IndexCache(self._workload, name, list(paths), bool(recipe), self._tree)
        known = cluster.first(lambda: cache.load() if cache else {})
        if missing := [file for file in range(len(paths)) if file not in known]:
            known.update(self.scan(format_named(name), paths, sizes, missing, recipe))
            self.warnings += cluster.first(lambda: cache.save(known) if cache and self._saves else [])
        return [known[file] for file in range(len(paths))]

    def scan(
        self, form: Format, paths: Paths, sizes: Ints, files: list[int], recipe: Recipe | None
    ) -> dict[int, Layout]:
        cluster, keys = self._cluster, self._workload.reader
        mine = files[cluster.rank :: cluster.size]
        reader = open_reader(paths, self._workload)
        done: dict[int, tuple[Layout, int]] = {}
        meters: dict[int, Meter] = {}

        def scan_file(file: int) -> None:
            meters[file] = meter = Meter()
            try:
                with (
                    cluster.watchdog.doing(f"indexing {paths[file]}") as progress,  # HDF5 can loop on a corrupt file
                    reader.source(file, int(sizes[file]), meter, progress) as source,
                    source.watched(),
                ):
                    layout = form.scan(source, self._workload, recipe)
            finally:
                reader.close_files(np.array([file]))
                del meters[file]
            done[file] = layout, meter.bytes_read

        watching = cluster.watchdog.watching(lambda: calls_under_way(paths, map(Meter.waiting, list(meters.values()))))
        with watching, self._progress.task("Indexing", len(mine), "files") as show:

            def tick() -> None:
                show(len(done))
                cluster.check()

            in_threads(scan_file, mine, min(keys.read_threads, len(mine)), tick, reader.stop)
        reader.close()  # not after a failure, when a thread may be stuck in a read
        self.retries += reader.retries
        scanned = {file: entry for theirs in cluster.gather(done) for file, entry in theirs.items()}
        self.bytes_read += sum(bytes_read for _, bytes_read in scanned.values())
        return {file: layout for file, (layout, _) in scanned.items()}
