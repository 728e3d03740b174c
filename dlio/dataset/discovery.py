"""Finds a dataset's files and samples, and completes the workload from them."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import ListedPaths, Paths
from dlio._native.reads import Meter, Reader, Throttle
from dlio.cluster import Cluster
from dlio.dataset.listing import anchored, list_files
from dlio.dataset.manifest import check_files, paths_of, read_manifest
from dlio.dataset.resolving import (
    check_comparable,
    is_described,
    rereading,
    resolve_buffers,
    resolve_reader,
    resolve_recipe,
)
from dlio.errors import UsageError
from dlio.formats import format_named
from dlio.formats.base import Format, Index, Layout
from dlio.formats.recipe import Recipe
from dlio.metrics.progress import SILENT, Progress
from dlio.storage.engine import calls_under_way, most_open_files
from dlio.storage.source import Source
from dlio.storage.workers import in_threads
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.effects import idle_keys, without_reading
from dlio.workload.schema import completed


@dataclass(frozen=True)
class Dataset:
    """An indexed dataset, and the workload with everything filled in that was left to be found."""

    workload: Workload
    index: Index
    index_seconds: float | None
    index_bytes_read: int
    warnings: list[str]
    recipe: Recipe | None = None  # of a generated dataset


def _files_wanted(workload: Workload, found: int, warnings: list[str]) -> int:
    wanted, place = workload.dataset.num_files_train or found, workload.dataset.data_folder
    if wanted > found:
        raise UsageError(
            f"dataset.num_files_train (-nf) is {wanted}, but {place} holds {plural(found, 'file')}. "
            "Correct it, or leave it unset."
        )
    if wanted < found:
        warnings.append(f"Only the first {wanted} of the {found} files in {place} are read.")
    return wanted


class _Scanner:
    """Scans files, shared out over ranks and threads."""

    def __init__(self, workload: Workload, cluster: Cluster, progress: Progress) -> None:
        self._workload, self._cluster, self._progress = workload, cluster, progress
        self.bytes_read = 0

    def scan(self, form: Format, paths: Paths, sizes: Ints, files: int, recipe: Recipe | None) -> list[Layout]:
        cluster, keys = self._cluster, self._workload.reader
        mine = range(cluster.rank, files, cluster.size)
        reader = Reader(paths, keys.transfer_size or 0, Throttle(0, 0), most_open_files())
        done: dict[int, tuple[Layout, int]] = {}
        meters: dict[int, Meter] = {}

        def scan_file(file: int) -> None:
            meters[file] = meter = Meter()
            try:
                layout = form.scan(Source(reader, meter, file, paths[file], int(sizes[file])), self._workload, recipe)
            finally:
                reader.close(np.array([file]))
                del meters[file]
            done[file] = layout, meter.bytes_read

        watching = cluster.watchdog.watching(lambda: calls_under_way(paths, map(Meter.waiting, list(meters.values()))))
        with watching, self._progress.task("Indexing", len(mine), "files") as show:

            def tick() -> None:
                show(len(done))
                cluster.check()

            in_threads(scan_file, mine, min(keys.read_threads, len(mine)), tick, reader.stop)
        everyone = cluster.gather(done)
        scanned = [everyone[file % cluster.size][file] for file in range(files)]
        self.bytes_read += sum(bytes_read for _, bytes_read in scanned)
        return [layout for layout, _ in scanned]


def _check_counts(workload: Workload, index: Index) -> None:
    stated = workload.dataset.num_samples_per_file
    if not index.samples:
        raise UsageError(f"the files in {workload.dataset.data_folder} hold no samples.")
    if stated and index.count_each != stated:
        file = int(np.argmax(index.counts != stated))
        raise UsageError(
            f"dataset.num_samples_per_file (-sf) is {stated}, but {index.paths[file]} holds "
            f"{plural(int(index.counts[file]), 'sample')}. Correct it, or leave it unset."
        )


def _invent(workload: Workload, cluster: Cluster, progress: Progress, ranks: int) -> Dataset:
    """Return a dataset that is never read, whose samples all have the mean size of the real one's."""
    workload, warnings = without_reading(workload)
    if cluster.first(lambda: is_described(workload)):
        recipe = Recipe.of(workload)
        files, size = recipe.num_files_train, recipe.record_length_bytes
        resolved, notes = resolve_recipe(workload, recipe, ranks, files)
        layout = Layout(recipe.num_samples_per_file, 0, size, dtype=recipe.dtype, shape=recipe.record_dims or (-1,))
        paths = paths_of(Path(workload.dataset.data_folder), recipe)
        index = Index(paths, np.broadcast_to(layout.stored_bytes, files), [layout], resolved)
        return Dataset(resolved, index, None, 0, warnings + notes)
    real = _index(workload, cluster, progress, ranks)
    index, first = real.index, next(layout for layout in real.index.layouts if layout.count)
    mean = index.total(lambda x: x.count * (x.decoded_bytes if x.shape == (-1,) and index.copies else x.record_bytes))
    size = max(1, round(mean / index.samples / first.dtype.itemsize)) * first.dtype.itemsize
    shape = first.shape if all(x.shape == first.shape for x in index.layouts if x.count) else (-1,)
    layouts = [Layout(x.count, 0, size, dtype=first.dtype, shape=shape) for x in index.layouts]
    index = Index(index.paths, index.file_bytes, layouts, real.workload)
    return replace(real, index=index, warnings=warnings + real.warnings)


def discover(workload: Workload, cluster: Cluster, progress: Progress = SILENT, ranks: int = 0) -> Dataset:
    """Index the workload's dataset, without writing anything. Every rank calls this; a plan gives other `ranks`."""
    find = _invent if workload.reader.data_loader == "synthetic" else _index
    return find(anchored(workload, cluster), cluster, progress, ranks or cluster.size)


def _index(workload: Workload, cluster: Cluster, progress: Progress, ranks: int) -> Dataset:
    start, keys = time.perf_counter(), workload.dataset
    folder, scanner = Path(keys.data_folder), _Scanner(workload, cluster, progress)
    if keys.format:
        format_named(keys.format).check_compression(keys.compression)
    warnings: list[str] = []
    paths: Paths
    manifest = cluster.first(lambda: read_manifest(folder))
    if manifest:
        check_comparable(workload, manifest.recipe)
        recipe, form = manifest.recipe, format_named(manifest.recipe.format)
        if keys.format not in (None, recipe.format):
            raise UsageError(f"dataset.format (-f) is {keys.format}, but {folder} holds {recipe.format} files.")
        files = _files_wanted(workload, recipe.num_files_train, warnings)
        resolved, notes = resolve_recipe(workload, recipe, ranks, files)
        paths, sizes = paths_of(folder, recipe, files), manifest.sizes(files)
        check_files(paths, manifest, cluster)
        layouts = [] if recipe.record_length_bytes_stdev else scanner.scan(form, paths, sizes, 1, recipe)
        if not layouts or (files > 1 and not layouts[0].repeats):
            layouts = scanner.scan(form, paths, sizes, files, recipe)
        index = form.index(paths, sizes, layouts, workload)
        _check_counts(workload, index)
    else:
        listing = cluster.first(lambda: list_files(keys.data_folder, keys.format))
        check_comparable(workload, None)
        files, form = _files_wanted(workload, len(listing.paths), warnings), format_named(listing.format)
        found = {"dataset.format": listing.format, "dataset.num_files_train": files}
        resolved = resolve_reader(completed(workload, found), ranks)
        notes = listing.warnings + idle_keys(resolved, from_manifest=False)
        paths, sizes = ListedPaths(listing.paths[:files]), listing.sizes[:files]
        index = form.index(paths, sizes, scanner.scan(form, paths, sizes, files, None), workload)
        _check_counts(workload, index)
        if len(empty := np.flatnonzero(index.counts == 0)):
            notes.append(f"No samples are in {plural(len(empty), 'file')}, such as {paths[int(empty[0])]}.")
        mean = round(index.total(lambda layout: layout.count * layout.record_bytes) / index.samples)
        if keys.record_length_bytes and abs(keys.record_length_bytes - mean) > 0.01 * mean:
            notes.append(f"dataset.record_length_bytes is {keys.record_length_bytes}, but the files have {mean}.")
        measured = {"dataset.num_samples_per_file": index.count_each, "dataset.record_length_bytes": mean or None}
        resolved = resolve_buffers(completed(resolved, measured))
    warnings += notes + rereading(resolved, ranks, solid=index.solid, together=index.together)
    warnings += dict.fromkeys(note for layout in index.layouts for note in layout.notes)
    seconds = time.perf_counter() - start
    return Dataset(resolved, index, seconds, scanner.bytes_read, warnings, manifest.recipe if manifest else None)
