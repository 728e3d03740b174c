"""Datasets whose format keeps its data in folders of files, as Zarr does. To a recipe, such a store is one file."""

import functools
import os
from collections.abc import Callable
from itertools import chain

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths
from dlio.cluster import Cluster
from dlio.dataset.manifest import Manifest, number_of, paths_of, remedy_for
from dlio.dataset.scanning import Scanner
from dlio.dataset.sharing import shared_files
from dlio.errors import DlioError, resized
from dlio.formats import format_named
from dlio.formats.base import FileLayout, Index, Layouts, packed
from dlio.formats.format import Format, StoreFiles
from dlio.formats.packed import DeltaEncodedList
from dlio.storage.backend import Backend
from dlio.storage.catalog import Catalog, FileStats
from dlio.storage.metered_file import MeteredFile
from dlio.workload.loader_settings import LoaderSettings


def _list_generated(
    backend: Backend, catalog: Catalog, manifest: Manifest, count: int
) -> tuple[ListedPaths, FileStats]:
    recipe = manifest.recipe
    stores = paths_of(backend, recipe, count)
    writer = format_named(recipe.format).writer(recipe)
    found = catalog.below(backend.normalised(os.path.join(backend.place, recipe.split)))
    listed = {path: file for file, path in enumerate(found.paths if found else ()) if number_of(path) is not None}
    files: list[int] = []
    firsts = []
    for store, path in enumerate(stores):
        catalog.check()
        firsts.append(len(files))
        for member in chain([path], writer.companions(path, store)):
            if member not in listed:
                raise DlioError(f"cannot find {member}: there is no such {backend.noun}.{remedy_for(manifest)}")
            files.append(listed[member])
    assert found
    stats = catalog.stats(found, np.array(files))
    sizes = np.add.reduceat(stats.sizes, firsts)
    expected = manifest.sizes(count)
    for store in np.flatnonzero(sizes != expected)[:1].tolist():
        raise resized(os.path.dirname(stores[store]), int(sizes[store]), int(expected[store]))
    return found.paths.chosen(np.array(files)), stats


def generated_files(
    backend: Backend, manifest: Manifest, count: int, cluster: Cluster
) -> tuple[ListedPaths, FileStats]:
    """List the first `count` stores of a generated dataset, and refuse one that is not whole. Every rank calls this.

    A chunk that is missing would otherwise pass for one that was never written.
    """
    own = None if cluster.rank else _list_generated(backend, backend.catalog(cluster.check), manifest, count)
    return shared_files(cluster, own)


def _with_empty_layouts(layouts: list[FileLayout], files: int) -> Layouts:
    """Return the layouts, followed by empty ones for the other files, which may be millions."""
    parts = packed([*layouts, FileLayout(0)]).parts
    numbers = np.minimum(np.arange(files), len(layouts))
    return DeltaEncodedList(parts._replace(kinds=parts.kinds[numbers], starts=parts.starts[numbers]))


def index_stores(
    form: Format,
    paths: ListedPaths,
    stats: FileStats,
    settings: LoaderSettings,
    catalog: Catalog,
    scanner: Scanner,
    cluster: Cluster,
) -> tuple[Index, Layouts]:
    """Index all files of some stores. It reads only their metadata, so nothing is cached. Every rank calls this."""
    assert form.arrange
    catalog.expect_listed(paths, stats.sizes, stats.fingerprints, cluster)

    def scan(files: Ints, scan_one: Callable[[MeteredFile], FileLayout]) -> Layouts:
        return scanner.each(scan_one, paths, stats.sizes, files)

    listed = functools.cache(lambda: set(map(hash, paths)))

    def left_out(folder: str) -> list[str]:
        found = catalog.below(folder)
        return [path for path in found.paths if hash(path) not in listed()] if found else []

    skips_damage = settings.reader.on_error == "skip"
    files = StoreFiles(paths, stats.sizes, scan, lambda folder: cluster.first(lambda: left_out(folder)), skips_damage)
    order, leading = form.arrange(files, settings.dataset)
    arranged = paths.chosen(order)
    sizes = stats.sizes[order]
    catalog.expect_listed(arranged, sizes, stats.fingerprints[order], cluster)
    layouts = _with_empty_layouts(leading, len(order))
    index = form.index(arranged, sizes, layouts, settings)
    index.listed_files = len(leading)
    return index, layouts
