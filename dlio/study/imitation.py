"""Chooses the `dataset` keys that generate the like of a dataset, with no name or byte of its own."""

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlio.dataset.writing import writer_for
from dlio.formats import format_named
from dlio.formats.base import FileLayout, Index, examples
from dlio.formats.format import Description
from dlio.pipeline.stream_compressed import INPUT_BYTES
from dlio.study.fitting import TOLERANCE, fit, read_bytes, recipe_of, sizes_read_whole
from dlio.study.imitated_chunks import ChunkMix
from dlio.study.imitated_counts import Requests, choose_counts
from dlio.study.table_imitation import group_requests, imitate_table
from dlio.workload import Parameters
from dlio.workload.keys.dataset import IMAGES, NUMPY_FORMATS, TABLES, ExtraArray

_MOST_PATHS_FOR_FOLDERS = 10**5
_MOST_ABSENT = 0.999999


@dataclass(frozen=True)
class Original:
    """A key that makes requests of its own, or the samples of a format that has no keys."""

    format: str
    index: Index
    description: Description
    mean_bytes: float  # of a sample
    stdev_bytes: float

    @property
    def shape(self) -> tuple[int, ...] | None:
        shapes = list(examples(self.index.layouts, lambda layout: layout.shape))
        return shapes[0] if len(shapes) == 1 and -1 not in shapes[0] else None

    @functools.cached_property
    def chunk_mix(self) -> ChunkMix | None:
        """The shapes of its chunks, if it is HDF5 that has several."""
        if self.format != "hdf5" or self.index.by_library or self.shape is None:
            return None
        if "num_dset_per_record" in self.description.generating:
            return None
        mix = ChunkMix(self.index, self.shape)
        return mix if len(mix.shapes) > 1 else None


def _is_chunked(name: str, original: Original) -> bool:
    """Return whether a request is for whole chunks. Only a filter makes it so in HDF5."""
    description = original.description
    is_filtered = description.compression != "none" or "compression" in description.generating
    return bool(description.chunk) and (name == "zarr" or is_filtered)


def _stored_chunks(name: str, layout: FileLayout) -> int:
    if not layout.count or layout.detail.chunks is None:
        return 0
    count: int = layout.detail.chunks.size // 3 - layout.detail.absent if name == "zarr" else len(layout.detail.chunks)
    return count


def _lacks_chunks(original: Original) -> bool:
    layouts = original.index.layouts
    return original.format == "zarr" and any(layout.count and layout.detail.absent for layout in layouts)


def _grid_size(original: Original, rows: Any) -> Any:
    """Return how many chunks cover so many rows."""
    depth, *tile = original.description.chunk
    tiles = math.prod(-(-length // step) for length, step in zip(original.shape or (), tile, strict=False))
    return tiles * -(-rows // depth)


def _requests(name: str, original: Original) -> Requests | None:
    """Return the requests of a key that is read in blocks or chunks."""
    index = original.index
    if (sizes := sizes_read_whole(index)) is not None:
        block_bytes = INPUT_BYTES if original.description.compression != "none" else sizes.sum()
        sample_bytes = sizes.sum() / index.samples
        blocks = np.ceil(sizes / block_bytes).sum()
        return Requests(blocks, lambda files, rows: files * np.ceil(rows * sample_bytes / block_bytes - 1e-9))
    if original.chunk_mix:
        return original.chunk_mix.in_order()
    # A series has chunks of its own for each sample, with no axis for the samples.
    has_layers = len(original.description.chunk) == len(original.shape or ()) + 1
    if not _is_chunked(name, original) or index.by_library or not has_layers:
        return None
    chunks = index.total(lambda layout: _stored_chunks(name, layout))
    if _lacks_chunks(original):
        return Requests(chunks, lambda files, rows: files * np.rint(chunks / files).clip(1, _grid_size(original, rows)))
    return Requests(chunks, lambda files, rows: files * _grid_size(original, rows)) if chunks else None


def _chunk_keys(original: Original, counts: Parameters) -> Parameters:
    """Return the keys for chunks that differ between the files, or of which some are absent."""
    files = counts["num_files_train"]
    if original.chunk_mix:
        return {"record_dims": list(original.shape or (1,)), "chunk_dims_by_file": original.chunk_mix.by_file(files)}
    if _lacks_chunks(original):
        stored = max(1, round(original.index.total(lambda layout: _stored_chunks("zarr", layout)) / files))
        share = 1 - stored / _grid_size(original, counts["num_samples_per_file"])
        return {"absent_chunks": min(round(share, 6), _MOST_ABSENT)} if share > 0 else {}
    return {}


def _shuffled_figures(originals: list[Original]) -> dict[str, Requests]:
    """Return the figures of a shuffled epoch, where they do not follow from those of one in order."""
    mix = originals[0].chunk_mix
    return mix.shuffled() if mix else {}


def _count_keys(name: str, originals: list[Original]) -> tuple[Parameters, float]:
    """Return the keys for the format and the counts, and the requests that they lead to, over the original's."""
    index = originals[0].index
    if name in TABLES:
        requests = group_requests([original.index for original in originals])
    else:
        requests = [found for original in originals if (found := _requests(name, original))]
    is_streamed = format_named(name).access == "stream" and not index.stream_compressed
    joins_samples = is_streamed or (name == "hdf5" and index.samples_per_chunk > 1)
    files, rows, excess = choose_counts(
        index, requests, _shuffled_figures(originals).values(), joins_samples=joins_samples
    )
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


def _first_guess(name: str, original: Original, counts: Parameters) -> Parameters:
    keys = counts | _sample_keys(name, original) | _compression_keys(name, original)
    keys |= dict(original.description.generating) | _chunk_keys(original, counts)
    if "chunk_dims_by_file" not in keys:
        return keys
    if original.index.samples_per_chunk > 1 and "compression" not in keys:  # The usual file has no filter.
        keys["compression"] = "gzip"
    return {key: value for key, value in keys.items() if key not in ("chunk_dims", "chunk_size", "record_length_bytes")}


def _imitate_samples(name: str, originals: list[Original], counts: Parameters) -> tuple[Parameters, float]:
    """Return the keys with an array for each original, and their bytes read over the originals'."""
    if name in NUMPY_FORMATS and originals[0].index.by_library:
        counts = counts | {"fortran_order": True}
    targets = [max(1, read_bytes(original.index) * original.index.samples) for original in originals]
    fitted = [fit(_first_guess(name, one, counts), target) for one, target in zip(originals, targets, strict=True)]
    (keys, *extras), excesses = zip(*fitted, strict=True)
    if extras:
        names = [f"array{number}" for number in range(1, len(originals))]
        keys["extra_arrays"] = [
            {"name": own_name} | {key: value for key, value in extra.items() if key in ExtraArray.model_fields}
            for own_name, extra in zip(names, extras, strict=True)
        ]
        keys["key"] = ["x" if name == "npz" else "records", *names]
    return keys, float(np.average(excesses, weights=targets))


def _has_own_order(original: Original) -> bool:
    """Return whether its writer chose where the chunks lie, which decides those that `stream` joins in a request."""
    details = (layout.detail for layout in original.index.layouts if layout.count)
    if original.format == "zarr":
        return any(stored.array.sharding for stored in details)
    return original.format == "hdf5" and any(not stored.contiguous or stored.runs is not None for stored in details)


def imitate(name: str, originals: list[Original], warnings: list[str], *, streams: bool) -> Parameters:
    """Return the keys that imitate a dataset of the format `name`, and add to `warnings` where they fall short.

    `streams` says that it is meant for `stream` access.
    """
    counts, requests = _count_keys(name, originals)
    if name in TABLES:
        keys, excess = imitate_table([original.index for original in originals], counts)
    else:
        keys, excess = _imitate_samples(name, originals, counts)
    for what, share in (("reads about {:.0%} of the bytes", excess), ("makes about {:.0%} of the requests", requests)):
        if abs(share - 1) > TOLERANCE:
            warnings.append(f"An imitation {what.format(share)} that this dataset does.")
    files = np.array([counts["num_files_train"]])
    rows = np.array([counts["num_samples_per_file"]])
    for what, figure in _shuffled_figures(originals).items():
        if abs((share := figure.imitated(files, rows)[0] / figure.original) - 1) > TOLERANCE:
            warnings.append(f"Shuffled, an imitation has about {share:.0%} of the {what} that this dataset has.")
    if streams and any(map(_has_own_order, originals)):
        warnings.append(
            "The chunks of an imitation lie in another order than this dataset's, so with reader.access=stream it may "
            "be far from its bytes and requests. It is fitted to indexed access."
        )
    if name == "hdf5" and any(original.index.by_library for original in originals):
        warnings.append("h5py reads this dataset, with its metadata, so an imitation may miss its bytes and requests.")
    return keys
