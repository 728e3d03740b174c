"""Makes the index of one key, from a manifest or from a listing. Every rank makes the same calls."""

import os
from functools import partial

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths, Paths
from dlio.cluster import Cluster
from dlio.dataset.manifest import MANIFEST, Manifest, check_files, check_some_files, paths_of
from dlio.dataset.scanning import Scanner
from dlio.dataset.stores import generated_files, index_stores
from dlio.formats import format_named
from dlio.formats.base import Index, Layouts
from dlio.formats.format import Format
from dlio.storage.backend import Backend
from dlio.storage.catalog import Catalog, FileStats, hash_rows
from dlio.workload.loader_settings import LoaderSettings


class Indexer:
    """Each method returns the index, and the layouts as the format gave them."""

    def __init__(self, backend: Backend, catalog: Catalog, scanner: Scanner, cluster: Cluster) -> None:
        self._backend = backend
        self._catalog = catalog
        self._scanner = scanner
        self._cluster = cluster
        self._by_key: dict[str, Layouts] = {}

    def _generated_stamps(self, form: Format, paths: Paths, manifest: Manifest) -> Ints:
        """Return stamps that also change when a file's companions or its `index_file` do."""
        stamps = self._catalog.generated_stamps(paths, manifest.source, form.companions)
        if not form.index_file:
            return stamps
        beside = np.zeros(len(paths), np.int64)
        for file, path in enumerate(paths):
            if found := self._catalog.single(form.index_file(path)):
                beside[file] = self._catalog.stats(found, np.arange(1)).stamps[0]
        return np.where((stamps != 0) & (beside != 0), hash_rows(stamps, beside), 0)

    def _stores(
        self, form: Format, paths: ListedPaths, stats: FileStats, settings: LoaderSettings
    ) -> tuple[Index, Layouts]:
        return index_stores(form, paths, stats, settings, self._catalog, self._scanner, self._cluster)

    def generated(self, manifest: Manifest, files: int, settings: LoaderSettings) -> tuple[Index, Layouts]:
        """Index the first `files` of a generated dataset."""
        backend = self._backend
        keys = settings.dataset
        recipe = manifest.recipe
        form = format_named(recipe.format)
        if form.arrange:
            return self._stores(form, *generated_files(backend, manifest, files, self._cluster), settings)
        paths = paths_of(backend, recipe, files)
        sizes = manifest.sizes(files)
        # The manifest is newer than the files that it lists, and the folder of a copy is as new as its last file.
        written_last = [os.path.join(backend.place, name) for name in (MANIFEST[recipe.split], recipe.split)]
        self._catalog.expect_generated(paths, sizes, manifest.source, written_last, self._cluster)
        check_files(backend, manifest, files, self._cluster)
        if interval := keys.listing_validation_interval:
            check_some_files(backend, manifest, files, interval, self._cluster)
        # A compressed array moves those that follow it.
        files_differ = recipe.extra_arrays or (recipe.record_length_bytes_stdev and not form.scans_one(keys))
        layouts = None if files_differ else self._scanner.first_layout(form, keys, paths, sizes, recipe)
        if not layouts or (files > 1 and not layouts[0].repeats):
            stamps_of = partial(self._generated_stamps, form, paths, manifest)
            layouts = self._scanner.layouts(recipe.format, keys, paths, sizes, recipe, stamps_of)
        return form.index(paths, sizes, layouts, settings), layouts

    def listed(
        self, name: str, paths: ListedPaths, stats: FileStats, settings: LoaderSettings, all_keys: tuple[str, ...]
    ) -> tuple[Index, Layouts]:
        """Index anyone's files of the format `name`, for one of `all_keys`."""
        from dlio.dataset.linked_files import with_linked_files
        from dlio.dataset.shard_lists import check_shard_list

        form = format_named(name)
        keys = settings.dataset
        if form.arrange:
            return self._stores(form, paths, stats, settings)
        if shard_list := form.shard_list:
            self._cluster.first(lambda: check_shard_list(self._backend, shard_list, paths, self._cluster.check))
        listed_files = len(paths)
        self._catalog.expect_listed(paths, stats.sizes, stats.fingerprints, self._cluster)
        if form.links_files and len(all_keys) > 1:  # Every key's index needs the files that any key links to.
            for key in all_keys:
                if key not in self._by_key:
                    one = keys.replaced(key=key)
                    self._by_key[key] = self._scanner.layouts(name, one, paths, stats.sizes, None, stats.stamps.view)
            layouts = self._by_key[str(keys.first_key)]
        elif form.scans_one(keys):
            layouts = self._scanner.first_layout(form, keys, paths, stats.sizes, None)
        else:
            layouts = self._scanner.layouts(name, keys, paths, stats.sizes, None, stats.stamps.view)
        others = [other for other in self._by_key.values() if other is not layouts]
        paths, sizes, layouts = with_linked_files(self._catalog, paths, stats, layouts, self._cluster, others)
        index = form.index(paths, sizes, layouts, settings)
        index.listed_files = listed_files
        return index, layouts
