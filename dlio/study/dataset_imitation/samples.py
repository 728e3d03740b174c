"""The first guess at the keys that generate the like of one key's samples. `fitting.py` then adjusts their bytes."""

import math

import numpy as np

from dlio.dataset.writing import writer_for
from dlio.formats import format_named
from dlio.formats.base import examples
from dlio.study.dataset_imitation.epoch_cost import read_bytes
from dlio.study.dataset_imitation.original import Original
from dlio.study.dataset_imitation.trials import recipe_of
from dlio.workload import Parameters
from dlio.workload.keys.dataset import IMAGES

_SMALLEST_LABELLED_BYTES = 2048
_MOST_ABSENT = 0.999999
_FEWEST_ABSENT = 0.005  # Fewer are not worth leaving out.


def _label_keys(original: Original) -> Parameters:
    """Leave out the label of a generated tar sample, if the original's samples have no room for it."""
    if original.format != "webdataset":
        return {}
    stored_bytes = original.index.total(lambda layout: layout.stored_bytes) / original.index.samples
    return {"tar_labels": False} if stored_bytes < _SMALLEST_LABELLED_BYTES else {}


def _imitated_bytes(original: Original) -> float:
    """Return the size of a generated sample. It also stands for the other members that are read with each sample."""
    if original.format not in ("tfrecord", "webdataset"):
        return original.mean_bytes
    framing_bytes = writer_for(recipe_of({"format": original.format} | _label_keys(original))).file_bytes(0)
    stored_bytes = original.index.total(lambda layout: layout.stored_bytes) / original.index.samples
    return max(original.mean_bytes, stored_bytes - framing_bytes)


def _stdev_bytes(original: Original) -> float:
    """Where one size is drawn for all samples of a streamed file, it may vary only as the files' means do.

    Otherwise a file of large samples would need several requests for what takes the original one.
    """
    if format_named(original.format).access != "stream" or recipe_of({"format": original.format}).draws_each_sample:
        return original.stdev_bytes
    return float(np.std([layout.record_bytes for layout in original.index.layouts if layout.count]))


def _sample_keys(original: Original) -> Parameters:
    """Return the keys for the samples' type, their shape or size, and their chunks."""
    keys: Parameters = {}
    dtype, *others = examples(original.index.layouts, lambda layout: layout.dtype)
    typed = original.format not in ("csv", "tfrecord", *IMAGES) and dtype.kind in "iufc" and not others
    shape = original.shape if typed else None
    if typed:
        keys["record_element_type"] = dtype.name
    if shape:
        keys["record_dims"] = list(shape)
    else:
        element_bytes = dtype.itemsize if typed else 1
        keys["record_length_bytes"] = max(1, round(_imitated_bytes(original) / element_bytes)) * element_bytes
        if stdev := round(_stdev_bytes(original)):
            keys["record_length_bytes_stdev"] = stdev
    chunk = original.description.chunk
    if chunk and shape:
        keys["chunk_dims"] = list(chunk)
    elif chunk:
        keys["enable_chunking"] = True
        keys["chunk_size"] = math.prod(chunk) * dtype.itemsize
    return keys


def _compression_keys(original: Original) -> Parameters:
    writable = format_named(original.format).compressions
    compression = original.description.compression
    if compression == "none" or not writable:
        return {}
    keys: Parameters = {"compression": compression if compression in writable else writable[0]}
    mean_bytes = _imitated_bytes(original)
    stored_bytes = read_bytes(original.index)
    ratio = min(mean_bytes / stored_bytes, mean_bytes // 32, 20) if stored_bytes else 1
    if ratio > 1.05 and original.format != "csv":
        keys["compress_ratio"] = round(ratio, 2)
    return keys


def absence_keys(stored: float, grid_size: int) -> Parameters:
    """Return the keys that leave so many of a file's chunks."""
    share = 1 - max(1, round(stored)) / grid_size
    return {"absent_chunks": min(round(share, 6), _MOST_ABSENT)} if share > _FEWEST_ABSENT else {}


def like_samples(original: Original, counts: Parameters) -> Parameters:
    """Add the original's type, shape, chunks and compression to the keys for the format and the counts."""
    files = counts["num_files_train"]
    keys = counts | _sample_keys(original) | _compression_keys(original) | _label_keys(original)
    keys |= dict(original.description.generating)
    if original.chunk_mix:
        if original.index.samples_per_chunk > 1 and "compression" not in keys:  # The usual file has no filter.
            keys["compression"] = "gzip"
        replaced = ("chunk_dims", "chunk_size", "record_length_bytes")
        shapes = {"record_dims": list(original.shape or (1,)), "chunk_dims_by_file": original.chunk_mix.by_file(files)}
        return {key: value for key, value in keys.items() if key not in replaced} | shapes
    if original.lacks_chunks:
        keys |= absence_keys(original.stored_chunks / files, original.grid_size(counts["num_samples_per_file"]))
    return keys
