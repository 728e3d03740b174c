"""Chooses the `dataset` keys that generate the like of a dataset, with no name or byte of its own."""

import math
import os
from dataclasses import dataclass

import numpy as np

from dlio.dataset.writing import writer_for
from dlio.formats import format_named
from dlio.formats.base import BLOCK_BYTES, FileLayout, Index, examples
from dlio.formats.format import Description
from dlio.study.fitting import TOLERANCE, fit, read_bytes, recipe_of, sizes_read_whole
from dlio.study.imitated_counts import Requests, choose_counts
from dlio.study.table_imitation import group_requests, imitate_table
from dlio.workload import Parameters
from dlio.workload.keys.dataset import IMAGES, NUMPY_FORMATS, TABLES, ExtraArray

_MOST_PATHS_FOR_FOLDERS = 10**5


@dataclass(frozen=True)
class Original:
    """A key that makes requests of its own, or the samples of a format that has no keys."""

    index: Index
    description: Description
    mean_bytes: float  # of a sample
    stdev_bytes: float

    @property
    def shape(self) -> tuple[int, ...] | None:
        shapes = list(examples(self.index.layouts, lambda layout: layout.shape))
        return shapes[0] if len(shapes) == 1 and -1 not in shapes[0] else None


def _is_chunked(name: str, original: Original) -> bool:
    """Return whether a request is for whole chunks. Only a compressor makes it so in HDF5."""
    return bool(original.description.chunk) and (name == "zarr" or original.description.compression != "none")


def _stored_chunks(name: str, layout: FileLayout) -> int:
    if not layout.count or layout.detail.chunks is None:
        return 0
    count: int = layout.detail.chunks.size // 3 - layout.detail.absent if name == "zarr" else len(layout.detail.chunks)
    return count


def _requests(name: str, original: Original) -> Requests | None:
    """Return the requests of a key that is read in blocks or chunks."""
    index = original.index
    if (sizes := sizes_read_whole(index)) is not None:
        block_bytes = BLOCK_BYTES if original.description.compression != "none" else sizes.sum()
        sample_bytes = sizes.sum() / index.samples
        blocks = np.ceil(sizes / block_bytes).sum()
        return Requests(blocks, lambda files, rows: files * np.ceil(rows * sample_bytes / block_bytes - 1e-9))
    if _is_chunked(name, original) and not index.by_library:
        depth, *tile = original.description.chunk
        shape = original.shape or ()
        tiles = math.prod(-(-length // step) for length, step in zip(shape, tile, strict=False))
        if len(tile) == len(shape):  # Otherwise it is a series, which has chunks of its own for each sample.
            chunks = index.total(lambda layout: _stored_chunks(name, layout))
            return Requests(chunks, lambda files, rows: tiles * files * -(-rows // depth)) if chunks else None
    return None


def _count_keys(name: str, originals: list[Original]) -> tuple[Parameters, float]:
    """Return the keys for the format and the counts, and the requests that they lead to, over the original's."""
    index = originals[0].index
    if name in TABLES:
        requests = group_requests([original.index for original in originals])
    else:
        requests = [found for original in originals if (found := _requests(name, original))]
    is_streamed = format_named(name).access == "stream" and not index.stream_compressed
    joins_samples = is_streamed or (name == "hdf5" and index.samples_per_chunk > 1)
    files, rows, excess = choose_counts(index, requests, joins_samples=joins_samples)
    keys: Parameters = {"format": name, "num_files_train": files, "num_samples_per_file": rows}
    folders = {os.path.dirname(index.paths[file]) for file in range(min(len(index.paths), _MOST_PATHS_FOR_FOLDERS))}
    if len(folders) > 1:
        keys["num_subfolders_train"] = len(folders)
    return keys, excess


def _imitated_bytes(name: str, original: Original) -> float:
    """Return the size of a generated sample. It also stands for the other members that are read with each sample."""
    if name not in ("tfrecord", "webdataset"):
        return original.mean_bytes
    framing_bytes = writer_for(recipe_of({"format": name})).file_bytes(0)
    stored_bytes = original.index.total(lambda layout: layout.stored_bytes) / original.index.samples
    return max(original.mean_bytes, stored_bytes - framing_bytes)


def _stdev_bytes(name: str, original: Original) -> float:
    """Where one size is drawn for all samples of a streamed file, it may vary only as the files' means do.

    Otherwise a file of large samples would need several requests for what takes the original one.
    """
    if format_named(name).access != "stream" or recipe_of({"format": name}).draws_each_sample:
        return original.stdev_bytes
    return float(np.std([layout.record_bytes for layout in original.index.layouts if layout.count]))


def _sample_keys(name: str, original: Original) -> Parameters:
    """Return the keys for the samples' type, their shape or size, and their chunks."""
    keys: Parameters = {}
    dtype, *others = examples(original.index.layouts, lambda layout: layout.dtype)
    typed = name not in ("csv", "tfrecord", *IMAGES) and dtype.kind in "iufc" and not others
    shape = original.shape if typed else None
    if typed:
        keys["record_element_type"] = dtype.name
    if shape:
        keys["record_dims"] = list(shape)
    else:
        element_bytes = dtype.itemsize if typed else 1
        keys["record_length_bytes"] = max(1, round(_imitated_bytes(name, original) / element_bytes)) * element_bytes
        if stdev := round(_stdev_bytes(name, original)):
            keys["record_length_bytes_stdev"] = stdev
    chunk = original.description.chunk
    if chunk and shape:
        keys["chunk_dims"] = list(chunk)
    elif chunk:
        keys["enable_chunking"] = True
        keys["chunk_size"] = math.prod(chunk) * dtype.itemsize
    return keys


def _compression_keys(name: str, original: Original) -> Parameters:
    writable = format_named(name).compressions
    compression = original.description.compression
    if compression == "none" or not writable:
        return {}
    keys: Parameters = {"compression": compression if compression in writable else writable[0]}
    mean_bytes = _imitated_bytes(name, original)
    stored_bytes = read_bytes(original.index)
    ratio = min(mean_bytes / stored_bytes, mean_bytes // 32, 20) if stored_bytes else 1
    if ratio > 1.05 and name != "csv":
        keys["compress_ratio"] = round(ratio, 2)
    return keys


def _imitate_samples(name: str, originals: list[Original], counts: Parameters) -> tuple[Parameters, float]:
    """Return the keys with an array for each original, and their bytes read over the originals'."""
    if name in NUMPY_FORMATS and originals[0].index.by_library:
        counts = counts | {"fortran_order": True}
    targets = [max(1, read_bytes(original.index) * original.index.samples) for original in originals]
    fitted = [
        fit(counts | _sample_keys(name, one) | _compression_keys(name, one) | dict(one.description.generating), target)
        for one, target in zip(originals, targets, strict=True)
    ]
    (keys, *extras), excesses = zip(*fitted, strict=True)
    if extras:
        names = [f"array{number}" for number in range(1, len(originals))]
        keys["extra_arrays"] = [
            {"name": own_name} | {key: value for key, value in extra.items() if key in ExtraArray.model_fields}
            for own_name, extra in zip(names, extras, strict=True)
        ]
        keys["key"] = ["x" if name == "npz" else "records", *names]
    return keys, float(np.average(excesses, weights=targets))


def imitate(name: str, originals: list[Original], warnings: list[str]) -> Parameters:
    """Return the keys that imitate a dataset of the format `name`, and add to `warnings` where they fall short."""
    counts, requests = _count_keys(name, originals)
    if name in TABLES:
        keys, excess = imitate_table([original.index for original in originals], counts)
    else:
        keys, excess = _imitate_samples(name, originals, counts)
    for what, share in (("reads about {:.0%} of the bytes", excess), ("makes about {:.0%} of the requests", requests)):
        if abs(share - 1) > TOLERANCE:
            warnings.append(f"An imitation {what.format(share)} that this dataset does.")
    if name == "hdf5" and any(original.index.by_library for original in originals):
        warnings.append("h5py also reads the metadata of this dataset, so an imitation reads less than it does.")
    return keys
