"""Indexes a workload's dataset, and completes the workload from what was found."""

import time
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from dlio.cluster import Cluster
from dlio.dataset.account import Account
from dlio.dataset.discovery import Dataset, Discovery
from dlio.dataset.manifest import paths_of
from dlio.errors import UsageError
from dlio.formats.base import FileLayout, Index, Layouts
from dlio.formats.limits import MOST_SYNTHETIC_FILES
from dlio.formats.recipe import Recipe
from dlio.meters.progress import SILENT, Progress
from dlio.phases.locations import data_backend, with_shared_folder
from dlio.phases.resolving import (
    check_comparable,
    is_described,
    rereading_warnings,
    resolve_buffers,
    resolve_file_access,
    resolve_reader,
    resolve_recipe,
    unused_key_warnings,
    with_steps_enough,
)
from dlio.workload import Workload
from dlio.workload.keys import completed
from dlio.workload.unused_keys import without_reading


@dataclass(frozen=True, eq=False, repr=False)
class IndexedDataset:
    """An indexed dataset, and the workload with everything filled in that was left to be found."""

    workload: Workload
    index: Index
    index_seconds: float | None
    index_bytes_read: int
    warnings: list[str]
    recipe: Recipe | None = None  # of a generated dataset
    scanned: Layouts | None = None  # the layouts as the format gave them
    account: Account = field(default_factory=Account)
    index_retries: int = 0

    @property
    def dataset(self) -> Dataset:
        """The part of this that a pipeline takes."""
        return Dataset(self.workload.loader_settings, data_backend(self.workload), self.index, self.recipe)


def _with_measured_sizes(workload: Workload, index: Index, warnings: list[str]) -> Workload:
    stated = workload.dataset.record_length_bytes
    mean = round(index.total(lambda layout: layout.count * layout.record_bytes) / index.samples)
    if stated and index.read_share == 1 and abs(stated - mean) > 0.01 * mean:
        warnings.append(f"dataset.record_length_bytes is {stated}, but the files have {mean}.")
    measured = {"dataset.num_samples_per_file": index.count_each, "dataset.record_length_bytes": mean or None}
    return resolve_buffers(completed(workload, measured))


def _index(workload: Workload, cluster: Cluster, progress: Progress, planned_ranks: int) -> IndexedDataset:
    start = time.perf_counter()
    ranks = planned_ranks or cluster.size
    with closing(data_backend(workload)) as backend:
        found = Discovery(backend, workload.loader_settings, cluster, progress, saves_index=not planned_ranks)
        check_comparable(workload, found.recipe)
        if found.recipe:
            resolved, warnings = resolve_recipe(workload, found.recipe, ranks, found.files)
        else:
            counted = completed(workload, {"dataset.format": found.format, "dataset.num_files_train": found.files})
            resolved = resolve_reader(counted, ranks)
            warnings = unused_key_warnings(resolved, from_manifest=False)
        index, layouts = found.index()
    if index.listed_files < found.files:  # A store has many files, and only its arrays can be dealt.
        resolved = resolve_file_access(resolved, workload.reader.file_access, ranks, index.listed_files, "array")
    if not found.recipe:
        resolved = _with_measured_sizes(resolved, index, warnings)
    warnings += rereading_warnings(
        resolved, ranks, stream_compressed=index.stream_compressed, samples_per_chunk=index.samples_per_chunk
    )
    return IndexedDataset(
        resolved,
        index,
        index_retries=sum(cluster.gather(found.scanner.retries + backend.retries)),
        index_seconds=time.perf_counter() - start,
        index_bytes_read=found.scanner.bytes_read,
        warnings=found.warnings + warnings,
        recipe=found.recipe,
        scanned=layouts,
        account=found.account,
    )


def _synthetic(workload: Workload, cluster: Cluster, progress: Progress, ranks: int) -> IndexedDataset:
    """Return a dataset that is never read, whose samples all have the mean size of the real one's."""
    workload, warnings = without_reading(workload)
    if cluster.first(lambda: is_described(workload)):
        workload = with_steps_enough(workload, ranks or cluster.size)
        if (workload.dataset.num_files_train or 0) > MOST_SYNTHETIC_FILES:
            raise UsageError(
                f"{workload.dataset.num_files_train:,} synthetic files are beyond the limit of "
                f"{MOST_SYNTHETIC_FILES:,}. Lower dataset.num_files_train, and raise dataset.num_samples_per_file."
            )
        recipe = Recipe.of(workload.dataset, workload.train.seed)
        files = recipe.num_files_train
        size = recipe.record_length_bytes
        resolved, notes = resolve_recipe(workload, recipe, ranks or cluster.size, files)
        layout = FileLayout(recipe.num_samples_per_file, 0, size, dtype=recipe.dtype, shape=recipe.record_dims or (-1,))
        paths = paths_of(data_backend(workload), recipe)
        index = Index(paths, np.broadcast_to(layout.stored_bytes, files), [layout], resolved.loader_settings)
        return IndexedDataset(resolved, index, None, 0, warnings + notes)
    real = _index(workload, cluster, progress, ranks)
    index = real.index
    first = next(layout for layout in real.index.layouts if layout.count)
    mean = index.total(lambda x: x.count * (x.decoded_bytes if x.shape == (-1,) and index.copies else x.record_bytes))
    size = max(1, round(mean / index.samples / first.dtype.itemsize)) * first.dtype.itemsize
    shape = first.shape if all(x.shape == first.shape for x in index.layouts if x.count) else (-1,)
    layouts = index.layouts.mapped(lambda x: FileLayout(x.count, 0, size, dtype=first.dtype, shape=shape), ("count",))
    index = Index(index.paths, index.file_bytes, layouts, real.workload.loader_settings)
    return replace(real, index=index, warnings=warnings + real.warnings)


def discover(workload: Workload, cluster: Cluster, progress: Progress = SILENT, ranks: int = 0) -> IndexedDataset:
    """Index the workload's dataset, and write only to the cache of indexes. Every rank calls this.

    `dlio plan` passes the number of `ranks` that it plans for, and then not even the cache is written.
    """
    find = _synthetic if workload.reader.data_loader == "synthetic" else _index
    return find(with_shared_folder(workload, cluster), cluster, progress, ranks)
