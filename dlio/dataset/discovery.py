"""Finds a dataset's files and samples, and completes the workload from them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dlio._native.heap import release_freed
from dlio._native.paths import Paths
from dlio.cluster import Cluster
from dlio.dataset.change_detection import expect_generated, expect_listed
from dlio.dataset.listing import anchored, shared_listing
from dlio.dataset.manifest import check_files, paths_of, read_manifest
from dlio.dataset.object_tree import tree_of
from dlio.dataset.resolving import (
    check_comparable,
    is_described,
    rereading,
    resolve_buffers,
    resolve_reader,
    resolve_recipe,
    with_steps_enough,
)
from dlio.dataset.scanning import Scanner
from dlio.dataset.trees import Tree
from dlio.errors import UsageError
from dlio.formats import format_named
from dlio.formats.base import FileLayout, Index, Layouts, examples
from dlio.formats.limits import MOST_SYNTHETIC_FILES
from dlio.formats.recipe import Recipe
from dlio.meters.progress import SILENT, Progress
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.schema import completed
from dlio.workload.unused_keys import idle_keys, without_reading


@dataclass(frozen=True)
class Dataset:
    """An indexed dataset, and the workload with everything filled in that was left to be found."""

    workload: Workload
    index: Index
    index_seconds: float | None
    index_bytes_read: int
    warnings: list[str]
    recipe: Recipe | None = None  # of a generated dataset
    scanned: Layouts | None = None  # the layouts as the format gave them
    passed_over: int = 0  # stray files
    index_retries: int = 0


def _files_wanted(workload: Workload, found: int, warnings: list[str]) -> int:
    wanted = workload.dataset.num_files_train or found
    place = workload.dataset.data_folder
    key = "dataset.num_files_train (-nf)"
    if workload.dataset.split == "valid":
        key = "dataset.num_files_eval"
        place = f"{place.rstrip('/')}/valid"
    if wanted > found:
        raise UsageError(
            f"{key} is {wanted}, but {place} holds {plural(found, 'file')}. Correct it, or leave it unset."
        )
    if wanted < found:
        warnings.append(f"Only the first {wanted} of the {found} files in {place} are read.")
    return wanted


def _check_counts(workload: Workload, index: Index) -> None:
    stated = workload.dataset.num_samples_per_file
    if not index.samples:
        raise UsageError(f"the files in {workload.dataset.data_folder} hold no samples.")
    if stated and index.count_each != stated and not index.one_a_file:
        file = int(np.argmax(index.counts != stated))
        raise UsageError(
            f"dataset.num_samples_per_file (-sf) is {stated}, but {index.paths[file]} holds "
            f"{plural(int(index.counts[file]), 'sample')}. Correct it, or leave it unset."
        )


def _holding(part: int, layout: FileLayout) -> str | None:
    return "".join(layout.holds[part : part + 1]) or None


def _of_layouts(workload: Workload, paths: Paths, layouts: Layouts) -> Iterator[str]:
    if any(layout.scattered for layout in layouts.kinds):
        guessed = workload.dataset.sample_axis is None and any(layout.last_axis for layout in layouts.kinds)
        guess = " They are taken to lie on the last axis, as DLIO writes them; dataset.sample_axis overrules that."
        yield (
            "Samples are not contiguous, so each array is read whole, and kept until its last sample." + guess * guessed
        )
    for part in range(min(2, max(len(layout.holds) for layout in layouts.kinds))):
        kinds = examples(layouts, partial(_holding, part))
        if len(kinds) > 1:
            one, other = (f"{paths[file]} has {kind[:80]}" for kind, file in kinds.items())
            yield f"The files' samples are not alike: {one}, and {other}."
            break


def _invent(workload: Workload, cluster: Cluster, progress: Progress, ranks: int) -> Dataset:
    """Return a dataset that is never read, whose samples all have the mean size of the real one's."""
    workload, warnings = without_reading(workload)
    if cluster.first(lambda: is_described(workload)):
        workload = with_steps_enough(workload, ranks or cluster.size)
        if (workload.dataset.num_files_train or 0) > MOST_SYNTHETIC_FILES:
            raise UsageError(
                f"{workload.dataset.num_files_train:,} synthetic files are beyond the limit of "
                f"{MOST_SYNTHETIC_FILES:,}. Lower dataset.num_files_train, and raise dataset.num_samples_per_file."
            )
        recipe = Recipe.of(workload)
        files = recipe.num_files_train
        size = recipe.record_length_bytes
        resolved, notes = resolve_recipe(workload, recipe, ranks or cluster.size, files)
        layout = FileLayout(recipe.num_samples_per_file, 0, size, dtype=recipe.dtype, shape=recipe.record_dims or (-1,))
        paths = paths_of(workload.dataset.data_folder, recipe)
        index = Index(paths, np.broadcast_to(layout.stored_bytes, files), [layout], resolved)
        return Dataset(resolved, index, None, 0, warnings + notes)
    real = _index(workload, cluster, progress, ranks)
    index = real.index
    first = next(layout for layout in real.index.layouts if layout.count)
    mean = index.total(lambda x: x.count * (x.decoded_bytes if x.shape == (-1,) and index.copies else x.record_bytes))
    size = max(1, round(mean / index.samples / first.dtype.itemsize)) * first.dtype.itemsize
    shape = first.shape if all(x.shape == first.shape for x in index.layouts if x.count) else (-1,)
    layouts = index.layouts.mapped(lambda x: FileLayout(x.count, 0, size, dtype=first.dtype, shape=shape), ("count",))
    index = Index(index.paths, index.file_bytes, layouts, real.workload)
    return replace(real, index=index, warnings=warnings + real.warnings)


def discover(workload: Workload, cluster: Cluster, progress: Progress = SILENT, ranks: int = 0) -> Dataset:
    """Index the workload's dataset, and write only to the cache of indexes. Every rank calls this.

    A plan gives `ranks` of its own, and writes nothing.
    """
    find = _invent if workload.reader.data_loader == "synthetic" else _index
    return find(anchored(workload, cluster), cluster, progress, ranks)


def _index(workload: Workload, cluster: Cluster, progress: Progress, ranks: int) -> Dataset:
    with tree_of(workload, cluster.check) as tree:
        return _index_in(tree, workload, cluster, progress, ranks)


def _index_in(tree: Tree, workload: Workload, cluster: Cluster, progress: Progress, ranks: int) -> Dataset:
    start = time.perf_counter()
    keys = workload.dataset
    folder = keys.data_folder
    scanner = Scanner(workload, cluster, progress, saves=not ranks)
    ranks = ranks or cluster.size
    if keys.format:
        format_named(keys.format).check_compression(keys.compression)
    warnings: list[str] = []
    paths: Paths
    passed_over = 0
    manifest = cluster.first(lambda: read_manifest(folder, keys.split, tree.store))
    if manifest:
        check_comparable(workload, manifest.recipe)
        recipe = manifest.recipe
        form = format_named(manifest.recipe.format)
        if keys.format not in (None, recipe.format):
            raise UsageError(f"dataset.format (-f) is {keys.format}, but {folder} holds {recipe.format} files.")
        files = _files_wanted(workload, recipe.num_files_train, warnings)
        resolved, notes = resolve_recipe(workload, recipe, ranks, files)
        paths = paths_of(folder, recipe, files)
        sizes = manifest.sizes(files)
        expect_generated(paths, sizes, folder, manifest, cluster)
        check_files(folder, manifest, files, cluster, tree.store)
        unlike = recipe.record_length_bytes_stdev and not form.scans_one(workload)
        layouts = None if unlike else scanner.first_layout(form, paths, sizes, recipe)
        if not layouts or (files > 1 and not layouts[0].repeats):
            stamps_of = partial(tree.generated_stamps, paths, manifest, form.companions)
            layouts = scanner.layouts(recipe.format, paths, sizes, recipe, stamps_of)
        index = form.index(paths, sizes, layouts, workload)
        _check_counts(workload, index)
    else:
        listing = shared_listing(folder, keys.format, keys.split, tree, cluster)
        check_comparable(workload, None)
        files = _files_wanted(workload, len(listing.paths), warnings)
        form = format_named(listing.format)
        found = {"dataset.format": listing.format, "dataset.num_files_train": files}
        resolved = resolve_reader(completed(workload, found), ranks)
        notes = listing.warnings + idle_keys(resolved, from_manifest=False)
        paths = listing.paths.chosen(slice(files))
        sizes, fingerprints, stamps = (column[:files] for column in listing.stats)
        expect_listed(paths, sizes, fingerprints, cluster)
        passed_over = listing.passed_over
        if form.scans_one(workload):
            layouts = scanner.first_layout(form, paths, sizes, None)
        else:
            layouts = scanner.layouts(listing.format, paths, sizes, None, stamps.view)
        index = form.index(paths, sizes, layouts, workload)
        _check_counts(workload, index)
        if len(empty := np.flatnonzero(index.counts == 0)):
            notes.append(f"No samples are in {plural(len(empty), 'file')}, such as {paths[int(empty[0])]}.")
        mean = round(index.total(lambda layout: layout.count * layout.record_bytes) / index.samples)
        if keys.record_length_bytes and index.read_share == 1 and abs(keys.record_length_bytes - mean) > 0.01 * mean:
            notes.append(f"dataset.record_length_bytes is {keys.record_length_bytes}, but the files have {mean}.")
        measured = {"dataset.num_samples_per_file": index.count_each, "dataset.record_length_bytes": mean or None}
        resolved = resolve_buffers(completed(resolved, measured))
        del listing, stamps
        release_freed()
    warnings += (
        notes
        + scanner.warnings
        + rereading(resolved, ranks, stream_compressed=index.stream_compressed, together=index.together)
    )
    warnings += dict.fromkeys(note for layout in index.layouts.kinds for note in layout.notes)
    warnings += _of_layouts(workload, paths, layouts)
    retries = sum(cluster.gather(scanner.retries + tree.store.retries))
    seconds = time.perf_counter() - start
    made_from = manifest.recipe if manifest else None
    return Dataset(resolved, index, seconds, scanner.bytes_read, warnings, made_from, layouts, passed_over, retries)
