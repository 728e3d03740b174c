"""Finds a dataset's files, and where the samples lie in them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from dlio._native.heap import release_freed
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.dataset.listing import shared_listing
from dlio.dataset.manifest import MANIFEST, Manifest, check_files, paths_of, read_manifest
from dlio.dataset.scanning import Scanner
from dlio.errors import UsageError
from dlio.formats import format_named
from dlio.formats.base import FileLayout, Index, Layouts, examples
from dlio.formats.recipe import Recipe
from dlio.meters.progress import Progress
from dlio.storage.backend import Backend
from dlio.units import plural
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings


@dataclass(frozen=True, eq=False)
class Dataset:
    """All that a pipeline needs to read a dataset."""

    settings: LoaderSettings
    backend: Backend
    index: Index
    recipe: Recipe | None  # of a generated dataset


def _files_wanted(keys: DatasetKeys, found: int, warnings: list[str]) -> int:
    wanted = keys.num_files_train or found
    place = keys.data_folder
    key = "dataset.num_files_train (-nf)"
    if keys.split == "valid":
        key = "dataset.num_files_eval"
        place = f"{place.rstrip('/')}/valid"
    if wanted > found:
        raise UsageError(
            f"{key} is {wanted}, but {place} holds {plural(found, 'file')}. Correct it, or leave it unset."
        )
    if wanted < found:
        warnings.append(f"Only the first {wanted} of the {found} files in {place} are read.")
    return wanted


def _check_counts(keys: DatasetKeys, index: Index) -> None:
    stated = keys.num_samples_per_file
    if not index.samples:
        raise UsageError(f"the files in {keys.data_folder} hold no samples.")
    if stated and index.count_each != stated and not index.one_a_file:
        file = int(np.argmax(index.counts != stated))
        raise UsageError(
            f"dataset.num_samples_per_file (-sf) is {stated}, but {index.paths[file]} holds "
            f"{plural(int(index.counts[file]), 'sample')}. Correct it, or leave it unset."
        )


def _content_words(part: int, layout: FileLayout) -> str | None:
    return "".join(layout.holds[part : part + 1]) or None


def _layout_warnings(keys: DatasetKeys, paths: Paths, layouts: Layouts) -> Iterator[str]:
    if any(layout.scattered for layout in layouts.kinds):
        warning = "Samples are not contiguous, so each array is read whole, and kept until its last sample."
        if keys.sample_axis is None and any(layout.last_axis for layout in layouts.kinds):
            warning += (
                " They are taken to lie on the last axis, as DLIO writes them; dataset.sample_axis overrules that."
            )
        yield warning
    for part in range(min(2, max(len(layout.holds) for layout in layouts.kinds))):
        kinds = examples(layouts, partial(_content_words, part))
        if len(kinds) > 1:
            one, other = (f"{paths[file]} has {kind[:80]}" for kind, file in kinds.items())
            yield f"The files' samples are not alike: {one}, and {other}."
            break


class Discovery:
    """Finds a dataset's files when it is made, and scans them in `index`. Every rank does both.

    The scan can be long, so what cannot work with the files' format and number is best refused in between.
    """

    def __init__(
        self, backend: Backend, settings: LoaderSettings, cluster: Cluster, progress: Progress, *, saves_index: bool
    ) -> None:
        keys = settings.dataset
        self._backend = backend
        self._settings = settings
        self._cluster = cluster
        self._catalog = backend.catalog(cluster.check)
        self.scanner = Scanner(backend, settings, cluster, progress, saves=saves_index)
        self.warnings: list[str] = []
        self.passed_over = 0  # The count of files in the folder that hold no data.
        if keys.format:
            format_named(keys.format).check_compression(keys.compression)
        self._manifest = cluster.first(lambda: read_manifest(backend, keys.split))
        self.recipe = self._manifest.recipe if self._manifest else None
        if self.recipe:
            self.format = self.recipe.format
            if keys.format not in (None, self.format):
                raise UsageError(
                    f"dataset.format (-f) is {keys.format}, but {backend.place} holds {self.format} files."
                )
            self.files = _files_wanted(keys, self.recipe.num_files_train, self.warnings)
        else:
            self._listing = shared_listing(backend, self._catalog, keys.format, keys.split, cluster)
            self.format = self._listing.format
            self.files = _files_wanted(keys, len(self._listing.paths), self.warnings)
            self.warnings += self._listing.warnings
            self.passed_over = self._listing.passed_over

    def _index_generated(self, manifest: Manifest) -> tuple[Index, Layouts]:
        backend = self._backend
        recipe = manifest.recipe
        form = format_named(recipe.format)
        paths = paths_of(backend, recipe, self.files)
        sizes = manifest.sizes(self.files)
        # The manifest is newer than the files that it lists, and the folder of a copy is as new as its last file.
        written_last = [os.path.join(backend.place, name) for name in (MANIFEST[recipe.split], recipe.split)]
        self._catalog.expect_generated(paths, sizes, manifest.source, written_last, self._cluster)
        check_files(backend, manifest, self.files, self._cluster)
        files_differ = recipe.record_length_bytes_stdev and not form.scans_one(self._settings.dataset)
        layouts = None if files_differ else self.scanner.first_layout(form, paths, sizes, recipe)
        if not layouts or (self.files > 1 and not layouts[0].repeats):
            stamps_of = partial(self._catalog.generated_stamps, paths, manifest.source, form.companions)
            layouts = self.scanner.layouts(recipe.format, paths, sizes, recipe, stamps_of)
        return form.index(paths, sizes, layouts, self._settings), layouts

    def _index_listed(self) -> tuple[Index, Layouts]:
        form = format_named(self.format)
        paths = self._listing.paths.chosen(slice(self.files))
        sizes, fingerprints, stamps = (column[: self.files] for column in self._listing.stats)
        del self._listing
        self._catalog.expect_listed(paths, sizes, fingerprints, self._cluster)
        if form.scans_one(self._settings.dataset):
            layouts = self.scanner.first_layout(form, paths, sizes, None)
        else:
            layouts = self.scanner.layouts(self.format, paths, sizes, None, stamps.view)
        return form.index(paths, sizes, layouts, self._settings), layouts

    def index(self) -> tuple[Index, Layouts]:
        """Return the index, and the layouts as the format gave them."""
        if self._manifest:
            index, layouts = self._index_generated(self._manifest)
        else:
            index, layouts = self._index_listed()
            release_freed()
        _check_counts(self._settings.dataset, index)
        if not self._manifest and len(empty := np.flatnonzero(index.counts == 0)):
            example = index.paths[int(empty[0])]
            self.warnings.append(f"No samples are in {plural(len(empty), 'file')}, such as {example}.")
        self.warnings += self.scanner.warnings
        self.warnings += dict.fromkeys(note for layout in index.layouts.kinds for note in layout.notes)
        self.warnings += _layout_warnings(self._settings.dataset, index.paths, layouts)
        return index, layouts
