"""The keys that generate a dataset like the job's."""

import math
from contextlib import suppress
from typing import NamedTuple

from dlio.errors import UsageError
from dlio.study.dataset_imitation.fitting import TOLERANCE, fit
from dlio.study.job_imitation.models import Value, Values, inferred, measured, unknown
from dlio.study.job_imitation.observation import Observation
from dlio.study.job_imitation.shape import SHARDED, Shape
from dlio.workload import Parameters
from dlio.workload.keys.dataset import IMAGES, TABLES

_ARRAYS = ("hdf5", "npy", "safetensors", "indexed_binary")
_RECORDS = tuple(name for name in SHARDED if name not in TABLES)
# The formats whose generated files are read in each way, after the one that stands in for any other.
_FORMATS = {
    "whole": ("files", *IMAGES, "npz", "tfrecord", *_ARRAYS),
    "scattered": ("indexed_binary", *_ARRAYS, *_RECORDS),
    "in_order": ("indexed_binary", *_ARRAYS, *_RECORDS),
    "stream": ("indexed_binary", "npz", *_ARRAYS, *SHARDED),
    "mapped": ("mmap_indexed_binary",),
}
_DRAW_EACH_SAMPLE = ("tfrecord", "mds")  # The other formats have one size of sample in each file.
_WITH_HEADERS = ("npy", "npz", "safetensors", "tfrecord")  # A few bytes too many would cost a file another request.
_LEAST_VARIATION = 0.01
_MOST_SUBFOLDERS = 10**6


class Counts(NamedTuple):
    files: int
    samples_per_file: int
    scale: float  # their product, as a share of the job's

    @property
    def samples(self) -> int:
        return self.files * self.samples_per_file


def counts_of(job: Observation, shape: Shape, scale: float, files_at_once: int) -> Counts:
    """Shrink the count of files while each reader keeps one, and then the files. Each rank keeps a sample."""
    files = job.amounts.files
    each = shape.samples_per_file
    if scale == 1:
        return Counts(files, each, 1)
    wanted = min(max(scale * files * each, job.ranks), files * each)
    if each == 1:
        fewer = round(wanted)
    else:  # A whole number of files for each reader keeps the readers equally busy.
        unit = job.ranks * files_at_once
        fewer = min(files, unit * math.ceil(round(wanted / each / unit, 6)))
    shorter = max(min(each, 2), round(wanted / fewer))
    return Counts(fewer, shorter, fewer * shorter / (files * each))


def _variation(job: Observation, shape: Shape, name: str) -> Value:
    """Return the standard deviation of a sample's size, as a share of the mean."""
    if shape.kind == "whole":
        return measured(float(job.extents.std() / job.extents.mean()), "of the files' sizes")
    if shape.kind == "scattered" and job.amounts.has_every_request:
        bulk = job.amounts.requests.bulk
        sizes, counts = job.amounts.requests
        if counts[sizes == bulk].sum() >= 0.8 * job.order.runs:
            return measured(0, "samples are of one size")
        if name in _DRAW_EACH_SAMPLE:
            return measured(job.order.run_variation, "of what is read in one place")
        return inferred(0, "sizes vary, but not within a generated file of this format")
    return unknown(0, "requests do not show where a sample ends")


def _keys(job: Observation, shape: Shape, counts: Counts, name: str, size: float) -> Parameters:
    variation = _variation(job, shape, name).value
    assert isinstance(variation, int | float)
    keys: Parameters = {
        "format": name,
        "num_files_train": counts.files,
        "num_samples_per_file": counts.samples_per_file,
        "record_length_bytes": max(1, round(size)),
        "record_length_bytes_stdev": round(size * variation) if variation > _LEAST_VARIATION else 0,
    }
    if name in TABLES:
        rows = max(1, min(round(job.amounts.requests.bulk / size), counts.samples_per_file))
        keys["parquet"] = {"row_group_size": rows}
    if name == "webdataset":
        keys["tar_labels"] = False
    return keys


def _fitted(job: Observation, shape: Shape, counts: Counts, size: float) -> Parameters:
    """Return the keys of the job's own format, if its files can take as many bytes, or else of a plain one."""
    plain, *others = _FORMATS[shape.kind]
    if job.files.format in others:
        with suppress(UsageError):  # The format cannot hold such samples, or its package is missing.
            keys, excess = fit(_keys(job, shape, counts, job.files.format, size), size * counts.samples)
            if abs(excess - 1) <= TOLERANCE / 2:
                if shape.kind == "whole" and job.files.format in _WITH_HEADERS:
                    keys["record_length_bytes"] = max(1, keys["record_length_bytes"] - round((excess - 1) * size))
                return keys
    return fit(_keys(job, shape, counts, plain, size), size * counts.samples)[0]


def _format(job: Observation, shape: Shape, name: str) -> Value:
    own = job.files.format
    if shape.kind == "mapped":
        return measured(name, f"the job maps its {own or 'own'} files")
    if name == own:
        return inferred(
            name, "from the files' names" + "; of their stored size, but not compressed" * job.files.is_compressed
        )
    if own:
        return inferred(name, f"it stands in for {own}, which cannot be generated here so as to be read alike")
    return inferred(name, "it stands in for a format that the files' names do not tell")


def dataset_keys(job: Observation, shape: Shape, counts: Counts, sample_bytes: float) -> Values:
    # Rounding the samples of a file must not change the file's size.
    size = sample_bytes * shape.samples / shape.passes / (job.amounts.files * shape.samples_per_file)
    size = sample_bytes if shape.kind == "whole" or abs(size / sample_bytes - 1) < 0.01 else size
    keys = _fitted(job, shape, counts, size)
    name = keys["format"]
    scaled = f"; scaled from {job.amounts.files:,} files of {shape.samples_per_file:,}" if counts.scale != 1 else ""
    samples_are = shape.samples_are
    values = {
        "dataset.format": _format(job, shape, name),
        "dataset.num_files_train": measured(counts.files, f"the files that were read{scaled}"),
        "dataset.num_samples_per_file": samples_are._replace(
            value=counts.samples_per_file,
            reason="a file's bytes, over a sample's" if shape.kind != "whole" else samples_are.reason,
        ),
        "dataset.record_length_bytes": samples_are._replace(value=keys["record_length_bytes"]),
        "dataset.record_length_bytes_stdev": _variation(job, shape, name)._replace(
            value=keys["record_length_bytes_stdev"]
        ),
    }
    if shape.kind == "whole":
        values["dataset.record_length_bytes"] = measured(
            keys["record_length_bytes"], "from the mean of the files' sizes"
        )
    if (subfolders := min(round(job.files.subfolders * counts.files / job.amounts.files), _MOST_SUBFOLDERS)) > 1:
        values["dataset.num_subfolders_train"] = measured(subfolders, "the folders that hold the files")
    if "parquet" in keys:
        values["dataset.parquet.row_group_size"] = inferred(
            keys["parquet"]["row_group_size"], "a row group is taken to be the usual request"
        )
    if "tar_labels" in keys:
        values["dataset.tar_labels"] = inferred(False, "a sample's size includes all its members")
    return values
