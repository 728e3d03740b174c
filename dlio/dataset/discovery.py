"""Finds a dataset's files, and where the samples lie in them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from dlio._native.heap import release_freed
from dlio._native.paths import ListedPaths, Paths
from dlio.cluster import Cluster
from dlio.dataset.account import Account, Amount, Role
from dlio.dataset.fields import with_fields
from dlio.dataset.indexing import Indexer
from dlio.dataset.manifest import MANIFEST, Manifest, read_manifest
from dlio.dataset.scanning import Scanner
from dlio.errors import DlioError, UsageError
from dlio.formats import format_named
from dlio.formats.base import FileLayout, Index, Layouts, examples
from dlio.formats.recipe import Recipe
from dlio.formats.split_names import ALL, TRAIN, VALIDATION, canonical
from dlio.meters.progress import Progress
from dlio.storage.backend import Backend
from dlio.storage.catalog import FileStats
from dlio.units import plural
from dlio.workload.keys.dataset import TABLES, DatasetKeys
from dlio.workload.loader_settings import LoaderSettings


@dataclass(frozen=True, eq=False, repr=False)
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
    if keys.role == "valid":
        key = "dataset.num_files_eval"
        place = f"the validation split of {place}"
    if wanted > found:
        raise UsageError(
            f"{key} is {wanted}, but {place} holds {plural(found, 'file')}. Correct it, or leave it unset."
        )
    if wanted < found:
        warnings.append(f"Only the first {wanted} of the {found} files in {place} are read.")
    return wanted


def _empty_files(index: Index) -> list[int]:
    """Return the listed files that hold no samples, and no data of another file's either."""
    indexes = index.key_indexes()
    linking = [one.layouts for one in indexes if any(layout.linked_files for layout in one.layouts.kinds)]
    linked = {path for layouts in linking for layout in layouts for path in layout.linked_files}
    empty = np.flatnonzero(index.counts[: index.listed_files] == 0).tolist()
    return [file for file in empty if index.paths[file] not in linked and not index.layout(file).damage]


def _unread_bytes(index: Index, layouts: Layouts) -> int:
    """Return the bytes of the files' arrays, columns and members that no key reads."""
    unread = layouts.column("passed_over_bytes")  # It has one number if all files have the same.
    by_first_key = int(unread[0]) * len(index.paths) if len(unread) == 1 else int(unread.sum())
    by_others = (index.own_bytes_of_all_keys() - index.own_bytes()) * index.samples if index.fields else 0
    return max(0, by_first_key - round(by_others))


def _check_counts(keys: DatasetKeys, index: Index) -> None:
    stated = keys.num_samples_per_file
    counts = index.counts[: index.listed_files]
    if not index.samples and (skipped := index.skipped_files()):
        raise DlioError(f"no file of the dataset is sound. {skipped[0]}")
    if not index.samples:
        raise UsageError(f"the files in {keys.data_folder} hold no samples.")
    if not stated or index.count_each == stated or index.one_a_file:
        return
    for file in np.flatnonzero(counts != stated).tolist():
        if index.layout(file).damage:
            continue
        raise UsageError(
            f"dataset.num_samples_per_file (-sf) is {stated}, but {index.paths[file]} holds "
            f"{plural(int(index.counts[file]), 'sample')}. Correct it, or leave it unset."
        )


def _check_values(name: str, index: Index) -> None:
    """Refuse a table of which there is nothing to read. One key may well be empty beside others."""
    if name in TABLES and not any(layout.stored_bytes for key in index.key_indexes() for layout in key.layouts):
        raise UsageError(f"the selected columns of {index.paths[0]} hold no values. Select others with dataset.key.")


def _content_words(part: int, layout: FileLayout) -> str | None:
    return "".join(layout.holds[part : part + 1]) or None


def _shape_of_several_axes(layout: FileLayout) -> tuple[int, ...] | None:
    return layout.shape if len(layout.shape) > 1 else None


def _layout_warnings(keys: DatasetKeys, paths: Paths, layouts: Layouts) -> Iterator[str]:
    if any(layout.scattered for layout in layouts.kinds):
        warning = "Samples are not contiguous, so each array is read whole, and kept until its last sample."
        if keys.sample_axis is None and any(layout.last_axis for layout in layouts.kinds):
            warning += (
                " They are taken to lie on the last axis, as DLIO writes them; dataset.sample_axis overrules that."
            )
        yield warning
    if keys.sample_axis == 0 and len(shapes := examples(layouts, _shape_of_several_axes)) > 1:
        one, other = (f"{paths[file]} has {list(shape)}" for shape, file in shapes.items())
        yield f"The files' rows differ in shape: {one}, and {other}. A pattern in dataset.data_folder picks some files."
    for part in range(min(2, max(len(layout.holds) for layout in layouts.kinds))):
        kinds = examples(layouts, partial(_content_words, part))
        if len(kinds) > 1:
            one, other = (f"{paths[file]} has {kind[:80]}" for kind, file in kinds.items())
            yield f"The files' samples are not alike: {one}, and {other}."
            break


def _manifest_to_read(keys: DatasetKeys, manifests: dict[str, Manifest | None]) -> Manifest | None:
    """Return the manifest that lists all of the split to read, if one does."""
    split = VALIDATION if keys.role == "valid" else canonical(keys.split or TRAIN)
    if split == TRAIN or (split == ALL and not manifests["valid"]):
        return manifests["train"]
    return manifests["valid"] if split == VALIDATION else None


def _for_other_split(keys: DatasetKeys, trained: Recipe) -> DatasetKeys:
    """Return the keys to train on more of a generated dataset than train/, or on another part of it.

    A count of files that train/ was generated with does not limit those.
    """
    files = None if keys.num_files_train == trained.num_files_train else keys.num_files_train
    return keys.replaced(num_files_train=files, format=keys.format or trained.format)


def _size(manifest: Manifest) -> Amount:
    files = manifest.recipe.num_files_train
    sizes = manifest.file_bytes
    return Amount(files, sizes * files if isinstance(sizes, int) else sum(sizes))


class Discovery:
    """Finds a dataset's files when it is made, and scans them in `index`. Every rank does both.

    The scan can be long, so what cannot work with the files' format and number is best refused in between.
    """

    def __init__(
        self, backend: Backend, settings: LoaderSettings, cluster: Cluster, progress: Progress, *, saves_index: bool
    ) -> None:
        keys = settings.dataset
        catalog = backend.catalog(cluster.check)
        self._settings = settings
        self._files: Manifest | tuple[ListedPaths, FileStats]
        self.scanner = Scanner(backend, settings, cluster, progress, saves=saves_index)
        self._indexer = Indexer(backend, catalog, self.scanner, cluster)
        self.warnings: list[str] = []
        self._class_names: list[str] = []
        self._split_refusal = ""
        if keys.format:
            format_named(keys.format).check_compression(keys.compression)
        manifests = cluster.first(lambda: {split: read_manifest(backend, split) for split in MANIFEST})
        manifest = _manifest_to_read(keys, manifests)
        trained = manifests["train"]
        if trained and manifest is not trained and keys.role == "train":
            keys = _for_other_split(keys, trained.recipe)
        self.recipe = manifest.recipe if manifest else None
        if manifest:
            self._files = manifest
            self.format = manifest.recipe.format
            if keys.format not in (None, self.format):
                raise UsageError(
                    f"dataset.format (-f) is {keys.format}, but {backend.place} holds {self.format} files."
                )
            self.files = _files_wanted(keys, manifest.recipe.num_files_train, self.warnings)
            sizes = manifest.sizes(manifest.recipe.num_files_train)
            self.account = Account(
                {Role.DATA if one is manifest else Role.OTHER_SPLIT: _size(one) for one in manifests.values() if one}
            )
        else:
            from dlio.dataset.listing import Wanted, shared_listing  # A generated dataset is never listed.

            listing = shared_listing(backend, catalog, Wanted(keys.format, keys.split, keys.role == "valid"), cluster)
            self.format = listing.format
            self.files = _files_wanted(keys, len(listing.paths), self.warnings)
            stats = FileStats(*(column[: self.files] for column in listing.stats))
            self._files = listing.paths.chosen(slice(self.files)), stats
            self._class_names = listing.class_names
            self._split_refusal = listing.split_refusal
            self.warnings += listing.warnings
            sizes = listing.stats.sizes
            self.account = listing.account
        self.account = self.account.with_unread(Amount(len(sizes) - self.files, int(sizes[self.files :].sum())))

    def _indexed(self, settings: LoaderSettings) -> tuple[Index, Layouts]:
        if isinstance(self._files, Manifest):
            return self._indexer.generated(self._files, self.files, settings)
        return self._indexer.listed(self.format, *self._files, settings, self._settings.dataset.all_keys)

    def index(self) -> tuple[Index, Layouts]:
        """Return the index, and the layouts as the format gave them."""
        index, layouts = with_fields(self._settings, self.format, self._indexed)
        index.class_names = self._class_names
        del self._files
        release_freed()
        if self._split_refusal and not any(layout.has_splits for layout in layouts.kinds):
            raise UsageError(self._split_refusal)
        _check_counts(self._settings.dataset, index)
        _check_values(self.format, index)
        skipped = index.skipped_files()
        self.account = self.account.with_unread(Amount(len(skipped), _unread_bytes(index, layouts)))
        if skipped:
            self.warnings.append(f"Skipped all of {plural(len(skipped), 'damaged file')}. The first: {skipped[0]}")
        if not self.recipe and len(empty := _empty_files(index)):
            example = index.paths[int(empty[0])]
            self.warnings.append(f"No samples are in {plural(len(empty), 'file')}, such as {example}.")
        self.warnings += self.scanner.warnings
        self.warnings += dict.fromkeys(note for layout in index.layouts.kinds for note in layout.notes)
        self.warnings += _layout_warnings(self._settings.dataset, index.paths, layouts)
        return index, layouts
