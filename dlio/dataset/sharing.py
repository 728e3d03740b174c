"""Gives every rank the same data folder and the files that rank 0 has listed, with one copy on each host."""

import numpy as np

from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.cluster.shared_arrays import from_first_rank
from dlio.storage import open_backend
from dlio.storage.catalog import FileStats
from dlio.workload.loader_settings import LoaderSettings


def shared_place(settings: LoaderSettings, cluster: Cluster) -> str:
    """Return the data folder. Where ranks have different working directories, a relative one means rank 0's."""
    place = settings.dataset.data_folder
    places = cluster.gather(open_backend(place, settings.storage).absolute(place))
    return place if len(set(places)) == 1 else places[0]


def shared_files(cluster: Cluster, listed: tuple[ListedPaths, FileStats] | None) -> tuple[ListedPaths, FileStats]:
    """Return rank 0's files. Every rank calls this, and the others give None. Only rank 0 gets the stamps."""
    nothing = np.arange(0)
    paths, stats = listed or (ListedPaths([]), FileStats(nothing, nothing, nothing))
    data, starts, sizes, fingerprints = (
        from_first_rank(cluster, values) for values in (paths.data, paths.starts, stats.sizes, stats.fingerprints)
    )
    return ListedPaths.of(data, starts), FileStats(sizes, fingerprints, stats.stamps)
