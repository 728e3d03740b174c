"""A dataset in figures, and the workload that imitates it."""

from array import array
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.meter import Meter
from dlio.cluster import Cluster
from dlio.dataset.account import Role
from dlio.documents import Model, means
from dlio.errors import AmbiguousArrayError, UsageError
from dlio.formats import format_named
from dlio.formats.base import Index, examples
from dlio.formats.format import Description
from dlio.meters.progress import Progress
from dlio.phases.discovery import IndexedDataset, discover
from dlio.phases.locations import data_backend
from dlio.results.models.io import PassedOver
from dlio.study.dataset_imitation.counts import usual_count
from dlio.study.dataset_imitation.original import Original
from dlio.study.dataset_imitation.search import imitate
from dlio.workload import Parameters, Workload
from dlio.workload.keys import completed
from dlio.workload.keys.dataset import FORMATS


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


def _describe_file(dataset: IndexedDataset, file: int) -> Description:
    index = dataset.index
    workload = dataset.workload
    assert dataset.scanned
    assert workload.dataset.format
    with closing(data_backend(workload).file_opener(index.paths, workload.reader.transfer_size)) as opener:
        source = opener.open(file, int(index.file_bytes[file]), Meter())
        layout = dataset.scanned[file % len(dataset.scanned)]
        return format_named(workload.dataset.format).describe(source, layout, workload.dataset)


def _original(dataset: IndexedDataset, sizes: Distribution | None = None) -> Original:
    """Describe one key for its imitation. A file of the usual count of samples stands for all."""
    index = dataset.index
    file = int(np.argmax(index.counts == usual_count(index)))
    sizes = sizes or _sample_sizes(index)
    assert dataset.workload.dataset.format
    by_samples = getattr(index, "by_samples", index)  # HDF5 that keeps its chunks has one, whose layouts are the same.
    return Original(dataset.workload.dataset.format, by_samples, _describe_file(dataset, file), sizes.mean, sizes.stdev)


def _imitation(dataset: IndexedDataset, found: Inspection, cluster: Cluster, progress: Progress) -> Parameters | None:
    if found.format not in FORMATS:
        return None
    originals = [_original(dataset, found.sample_bytes)]
    for field in (field for field in dataset.index.fields if not field.shares_pieces):
        alone = {"dataset.key": field.name, "dataset.decode_images": False, "dataset.record_length_bytes": None}
        originals.append(_original(discover(completed(dataset.workload, alone), cluster, progress)))
    try:
        return imitate(dataset.dataset, originals, found.warnings)
    except UsageError:  # dlio cannot write such files.
        return None


def inspect(workload: Workload, cluster: Cluster, progress: Progress) -> Inspection:
    """Index a dataset and describe it. `cluster` has only this process."""
    if workload.reader.data_loader == "synthetic":
        raise UsageError("inspect describes files, and reader.data_loader=synthetic reads none. Leave that unset.")
    # Shuffled access may index Arrow otherwise, and an imitation must suit both.
    dataset = _discover(completed(workload, {"reader.sample_shuffle": "off"}), cluster, progress)
    index = dataset.index
    format_name = dataset.workload.dataset.format
    assert format_name
    description = _describe_file(dataset, int(np.argmax(index.counts > 0)))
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
    found.imitation = _imitation(dataset, found, cluster, progress)
    return found
