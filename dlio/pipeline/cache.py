"""The page cache before an epoch: emptied if that is asked for, and measured."""

import numpy as np

from dlio._native import pages
from dlio.cluster import Cluster
from dlio.dataset.manifest import FILES_AT_ONCE
from dlio.formats.base import Index
from dlio.metrics.tally import Caching
from dlio.storage.workers import in_threads
from dlio.workload import Workload
from dlio.workload.keys.storage import on_s3

_FILES_SAMPLED = 256  # by each rank, where it does not have to open them all to evict them


def prepare_cache(index: Index, workload: Workload, cluster: Cluster) -> Caching:
    """Each host has its own page cache, so the ranks of each share out all of the files."""
    if on_s3(workload.dataset.data_folder):
        return Caching()
    paths, neighbours, evicts = index.paths, cluster.neighbours, workload.reader.cache == "evict"
    mine = range(neighbours.index(cluster.rank), len(paths), len(neighbours))
    if not evicts:
        mine = mine[:: 1 + len(mine) // _FILES_SAMPLED]
    parts: list[tuple[int, int, int, float]] = []

    def visit(first: int) -> None:
        run = mine[first : first + FILES_AT_ONCE]
        files = np.arange(run.start, run.stop, run.step)
        with cluster.watchdog.doing(f"{'evicting' if evicts else 'looking at'} the files from {paths[run[0]]} on"):
            shares = (pages.evict if evicts else pages.residency)(paths, files)
        sizes, known = index.file_bytes[files], shares >= 0
        failures = int((shares == pages.REFUSED).sum())
        parts.append((failures, int(sizes.sum()), int(sizes[known].sum()), float((sizes * shares)[known].sum())))

    runs = range(0, len(mine), FILES_AT_ONCE)
    in_threads(visit, runs, min(workload.reader.read_threads, len(runs)), cluster.check, lambda: None)
    return Caching(*map(sum, zip(*parts, strict=True)))
