"""A dataset in figures, and the workload that imitates it."""

import os
from array import array
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.reads import Meter
from dlio.cluster import Cluster
from dlio.dataset.account import Role
from dlio.dataset.writing import writer_for
from dlio.documents import Model, means
from dlio.errors import AmbiguousArrayError, UsageError
from dlio.formats import format_named
from dlio.formats.base import Index, examples
from dlio.formats.format import Description
from dlio.meters.progress import Progress
from dlio.phases.discovery import IndexedDataset, discover
from dlio.phases.locations import data_backend
from dlio.results.models.io import PassedOver
from dlio.study.fitting import TOLERANCE, fit, recipe_of
from dlio.study.table_imitation import imitate_table
from dlio.workload import Parameters, Workload
from dlio.workload.keys import completed
from dlio.workload.keys.dataset import FORMATS, IMAGES, TABLES

_MOST_PATHS_FOR_FOLDERS = 10**5
_SAMPLES_SLACK = 0.03


class Distribution(Model):
    """Sizes or counts."""

    min: int = means("The least.")
    p50: int = means("The median.")
    p99: int = means("The 99th percentile.")
    max: int = means("The most.")
    mean: float = means("The mean.")
    stdev: float = means("The standard deviation.")


class IndexCost(Model):
    """What it took to index the files."""

    seconds: float | None = means("How long.")
    bytes_read: int | None = means("Of the files.")


class FileAmount(Model):
    """Some files, and their size."""

    files: int = means("The number of files.")
    bytes: int = means("Their size.")


class FileAccount(Model):
    """Every file under the path, by what it is to a run."""

    data: FileAmount = means("The files of the samples, and the index files that they need.")
    label: FileAmount = means("Captions, annotations and tables of labels.")
    sidecar: FileAmount = means("What describes the dataset or a shard.")
    other_split: FileAmount = means("The files of the splits that are not read.")
    leftover: FileAmount = means("What a tool left behind, and second copies.")
    unknown: FileAmount = means("What may be data, and is not read.")


class Inspection(Model):
    """What `dlio inspect --json` prints."""

    schema: int = means("The version of this format.", default=1)
    path: str = means("The folder, file or glob.")
    format: str = means("Of the files.")
    files: int = means("How many there are.")
    files_passed_over: int = means("Others that lie among them.")
    account: FileAccount = means("What each file under the path is.")
    passed_over: PassedOver = means("What a run does not read.")
    samples: int = means("In all of them.")
    bytes: int = means("That they take.")
    file_bytes: Distribution = means("The size of a file.")
    samples_per_file: Distribution = means("The samples in one.")
    sample_bytes: Distribution = means("The size of a sample.")
    dtype: str | None = means("Of the samples' elements, or `null` if they differ.")
    shape: list[int] | None = means("Of a sample, or `null` if they differ. An axis of -1 varies in length.")
    key: str | None = means("The array, column or feature that holds the samples.")
    keys: list[str] = means("All those of the first file.")
    layout: str = means("How the first file stores its samples, in words.")
    compression: str = means("Of the first file.")
    index: IndexCost = means("The indexing.")
    imitation: Parameters | None = means("The `dataset` keys that generate its like, if dlio can.", default=None)
    warnings: list[str] = means("What a run would warn of.")


def _distribution(values: NDArray[Any], weights: NDArray[Any]) -> Distribution:
    order = np.argsort(values)
    mean = np.average(values, weights=weights)
    positions = np.searchsorted(np.cumsum(weights[order]), np.array([0.5, 0.99]) * weights.sum())
    p50, p99 = values[order][positions].tolist()
    variance = np.average((values - mean) ** 2, weights=weights)
    return Distribution(
        min=int(values.min()), p50=p50, p99=p99, max=int(values.max()), mean=float(mean), stdev=float(np.sqrt(variance))
    )


def _sample_sizes(index: Index) -> Distribution:
    """Where a file gives the sizes of only some of its samples, those stand for all of them."""
    sizes = array("q")
    weights = array("d")
    for layout in index.layouts:
        if layout.count:
            own = index.sample_sizes(layout)
            sizes.frombytes(own.tobytes())
            weights.frombytes(np.full(len(own), layout.count / len(own)).tobytes())
    return _distribution(np.frombuffer(sizes, np.int64), np.frombuffer(weights))


def _discover(workload: Workload, cluster: Cluster, progress: Progress) -> IndexedDataset:
    """Index the dataset. Where the files hold several arrays, take the first that can be read."""
    try:
        return discover(workload, cluster, progress)
    except AmbiguousArrayError as error:
        if workload.dataset.key:
            raise
        for key in error.choices:
            try:
                dataset = discover(completed(workload, {"dataset.key": key}), cluster, progress)
            except UsageError:
                continue
            dataset.warnings.append(
                f"The files hold several arrays. These figures are for dataset.key={key}; a run needs that key."
            )
            return dataset
        raise


def _describe_first_file(dataset: IndexedDataset, format_name: str) -> Description:
    index = dataset.index
    workload = dataset.workload
    assert dataset.scanned
    file = next(file for file, layout in enumerate(dataset.scanned) if layout.count)
    with closing(data_backend(workload).file_opener(index.paths, workload.reader.transfer_size)) as opener:
        source = opener.open(file, int(index.file_bytes[file]), Meter())
        return format_named(format_name).describe(source, dataset.scanned[file], workload.dataset)


def _count_keys(index: Index) -> Parameters:
    """Generated files hold equally many samples, so it may take a few more or fewer files to hold the same total."""
    found = int((index.counts > 0).sum())
    nearest_first = (found + sign * step for step in range(found // 2 + 1) for sign in (1, -1))
    fitting = (n for n in nearest_first if abs(n * round(index.samples / n) / index.samples - 1) <= _SAMPLES_SLACK)
    files = next(fitting, found)
    keys = {"num_files_train": files, "num_samples_per_file": round(index.samples / files)}
    folders = {os.path.dirname(index.paths[file]) for file in range(min(len(index.paths), _MOST_PATHS_FOR_FOLDERS))}
    if len(folders) > 1:
        keys["num_subfolders_train"] = len(folders)
    return keys


def _imitated_bytes(found: Inspection, index: Index) -> float:
    """Return the size of a generated sample. It also stands for the other members that are read with each sample."""
    if found.format not in ("tfrecord", "webdataset"):
        return found.sample_bytes.mean
    framing_bytes = writer_for(recipe_of({"format": found.format})).file_bytes(0)
    stored_bytes = index.total(lambda layout: layout.stored_bytes) / index.samples
    return max(found.sample_bytes.mean, stored_bytes - framing_bytes)


def _sample_keys(found: Inspection, description: Description, index: Index) -> Parameters:
    """Return the keys for the samples' type, their shape or size, and their chunks."""
    keys: Parameters = {}
    dtype = np.dtype(next(layout.dtype for layout in index.layouts if layout.count))
    typed = found.format not in ("csv", "tfrecord", *IMAGES) and dtype.kind in "iufc" and found.dtype is not None
    shaped = typed and found.shape and -1 not in found.shape
    if typed:
        keys["record_element_type"] = dtype.name
    if shaped:
        keys["record_dims"] = found.shape
    else:
        element_bytes = dtype.itemsize if typed else 1
        keys["record_length_bytes"] = max(1, round(_imitated_bytes(found, index) / element_bytes)) * element_bytes
        if stdev := round(found.sample_bytes.stdev):
            keys["record_length_bytes_stdev"] = stdev
    if description.chunk and shaped:
        keys["chunk_dims"] = list(description.chunk)
    elif description.chunk:
        keys["enable_chunking"] = True
        keys["chunk_size"] = int(np.prod(description.chunk)) * dtype.itemsize
    return keys


def _compression_keys(found: Inspection, index: Index) -> Parameters:
    writable = format_named(found.format).compressions
    if found.compression == "none" or not writable:
        return {}
    keys: Parameters = {"compression": found.compression if found.compression in writable else writable[0]}
    mean_bytes = _imitated_bytes(found, index)
    ratio = min(mean_bytes / index.own_bytes(), mean_bytes // 32, 20) if index.own_bytes() else 1
    if ratio > 1.05 and found.format != "csv":
        keys["compress_ratio"] = round(ratio, 2)
    return keys


def _imitation(found: Inspection, description: Description, index: Index) -> Parameters | None:
    """Return the `dataset` keys that generate the like of a dataset, with no name or byte of its own."""
    if found.format not in FORMATS:
        return None
    counts = {"format": found.format, **_count_keys(index)}
    keys = {
        **counts,
        **_sample_keys(found, description, index),
        **_compression_keys(found, index),
        **description.generating,
    }
    try:
        if found.format in TABLES:
            keys, excess = imitate_table(index, counts)
        else:
            keys, excess = fit(keys, max(1, index.own_bytes_of_all_keys() * index.samples))
    except UsageError:  # dlio cannot write such files.
        return None
    if len(index.read_apart()) > 1:
        left_out = " and reads only the first" if found.format in TABLES else ""
        found.warnings.append(f"An imitation has one key{left_out}, so it makes fewer requests than these keys do.")
    if abs(excess - 1) > TOLERANCE:
        found.warnings.append(f"An imitation reads about {excess:.0%} of the bytes that this dataset does.")
    return keys


def inspect(workload: Workload, cluster: Cluster, progress: Progress) -> Inspection:
    """Index a dataset and describe it. `cluster` has only this process."""
    dataset = _discover(workload, cluster, progress)
    index = dataset.index
    format_name = dataset.workload.dataset.format
    assert format_name
    description = _describe_first_file(dataset, format_name)
    account = dataset.account
    equal_weights = np.ones(len(index.paths))
    shapes = set(examples(index.layouts, lambda layout: layout.shape))
    dtypes = set(examples(index.layouts, lambda layout: layout.dtype))
    found = Inspection(
        path=workload.dataset.data_folder,
        format=format_name,
        files=len(index.paths),
        files_passed_over=sum(account.amount(role).files for role in set(Role) - {Role.DATA, Role.OTHER_SPLIT}),
        account=FileAccount(**{role.name.lower(): FileAmount(**account.amount(role)._asdict()) for role in Role}),
        passed_over=PassedOver(**account.passed_over._asdict()),
        samples=index.samples,
        bytes=int(index.file_bytes.sum()),
        file_bytes=_distribution(index.file_bytes, equal_weights),
        samples_per_file=_distribution(index.counts[: index.listed_files], equal_weights[: index.listed_files]),
        sample_bytes=_sample_sizes(index),
        dtype=str(dtypes.pop()) if len(dtypes) == 1 else None,
        shape=list(shapes.pop()) if len(shapes) == 1 else None,
        key=description.key,
        keys=list(description.keys),
        layout=description.layout,
        compression=description.compression,
        index=IndexCost(seconds=dataset.index_seconds, bytes_read=dataset.index_bytes_read),
        warnings=dataset.warnings,
    )
    found.imitation = _imitation(found, description, index)
    return found
