"""Adds the files that hold other files' data, as the sources of a virtual HDF5 dataset do."""

from itertools import chain

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.errors import DlioError
from dlio.formats.base import FileLayout, Layouts, packed
from dlio.storage.catalog import Catalog, FileStats


def with_linked_files(
    catalog: Catalog, paths: ListedPaths, stats: FileStats, layouts: Layouts, cluster: Cluster
) -> tuple[ListedPaths, Ints, Layouts]:
    """Return the paths, their sizes and their layouts, with the linked files last. Those hold no samples themselves."""
    if not any(layout.linked_files for layout in layouts.kinds):
        return paths, stats.sizes, layouts
    linked = list(dict.fromkeys(path for layout in layouts for path in layout.linked_files))

    def stats_of(path: str) -> FileStats:
        found = catalog.single(path)
        if found is None:
            raise DlioError(f"{path} is missing, and holds data of this dataset. Restore it.")
        return catalog.stats(found, np.arange(1))

    every = [stats, *cluster.first(lambda: [stats_of(path) for path in linked])]
    all_paths = ListedPaths(chain(paths, linked))
    sizes = np.concatenate([one.sizes for one in every])
    catalog.expect_listed(all_paths, sizes, np.concatenate([one.fingerprints for one in every]), cluster)
    return all_paths, sizes, packed(chain(layouts, (FileLayout(0) for _ in linked)))
