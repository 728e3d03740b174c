"""Finds where the bytes of one HDF5 dataset lie."""

import math
from typing import Any, NamedTuple

import h5py
import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio.errors import UsageError, damaged
from dlio.formats.hdf5.filters import INSTALL_IT, can_undo, filters_of, is_installed
from dlio.formats.limits import check_expansion
from dlio.storage.metered_file import MeteredFile

_MOST_CHUNKS_A_WRITTEN_ONE = 1000  # An unwritten chunk takes as much of the index as a written one.


class Storage(NamedTuple):
    """How a file's samples are stored: the `detail` of its layout. A contiguous dataset is a single chunk."""

    key: str
    chunk: tuple[int, ...]
    filters: tuple[int, ...]  # as `filters_of` gives them
    chunks: Ints | None  # (offset, size, filters skipped) in C order of the grid; None where only h5py can read it
    contiguous: bool = False
    fill: tuple[int, ...] = ()  # the bytes of the fill value, if some chunks were never written. Their size is 0.
    # The names of the datasets, if a sample is spread over several. `chunk` then has an axis for them.
    parts: tuple[str, ...] = ()
    whole: bool = False  # whether a whole dataset is a sample. `chunk` then has a first axis of 1.
    has_row_labels: bool = False
    is_series: bool = False
    ragged: bool = False  # whether the items have variable length, so that a sample is their values end to end
    # These are set if the samples come from several datasets, or from another file. `runs.py` explains them.
    runs: Ints | None = None
    geometries: Ints | None = None
    addresses: Bytes | None = None

    def taken_whole(self) -> "Storage":
        return self._replace(chunk=(1, *self.chunk), whole=True)


def _filters(properties: Any) -> list[Any]:
    return list(map(properties.get_filter, range(properties.get_nfilters())))


def check_filters(dataset: Any, path: str) -> None:
    """Refuse a dataset that needs a filter which is not installed."""
    for number, *_, name in _filters(dataset.id.get_create_plist()):
        if not is_installed(number):
            raise UsageError(
                f"{path} needs HDF5 filter {number} ({name.decode(errors='replace')}), which is not installed. "
                f"{INSTALL_IT}"
            )


def _grid(dataset: Any) -> list[int]:
    return [-(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True)]


def _chunk_table(dataset: Any) -> Ints | None:
    """Return (offset, size, filters skipped) for every chunk, or None if hardly any were written."""
    grid = _grid(dataset)
    written = dataset.id.get_num_chunks()
    if not 0 < written <= math.prod(grid) <= written * _MOST_CHUNKS_A_WRITTEN_ONE:
        return None
    rows = np.empty((written, 3 + len(grid)), np.int64)
    places = iter(range(len(rows)))

    def note(info: Any) -> None:
        rows[next(places)] = (info.byte_offset, info.size, info.filter_mask, *info.chunk_offset)

    dataset.id.chunk_iter(note)
    found = np.zeros((math.prod(grid), 3), np.int64)
    found[np.ravel_multi_index(tuple((rows[:, 3:] // dataset.chunks).T), grid)] = rows[:, :3]
    if np.count_nonzero(found[:, 1]) != written:
        raise ValueError("a chunk is empty, or is listed twice")
    # An unwritten chunk gets the place where the one before it ends, so that it does not cut a request in two.
    is_written = found[:, 1] != 0
    latest = np.maximum.accumulate(np.where(is_written, np.arange(len(found)), is_written.argmax()))
    found[~is_written, 0] = (found[latest, 0] + found[latest, 1])[~is_written]
    return found


def _fill_value(dataset: Any, chunks: Ints) -> tuple[int, ...]:
    """Return the bytes of a value that h5py gives for an unwritten chunk, if there is one."""
    if chunks[:, 1].all():
        return ()
    corner = np.multiply(np.unravel_index((chunks[:, 1] == 0).argmax(), _grid(dataset)), dataset.chunks).tolist()
    return tuple(dataset[tuple(slice(at, at + 1) for at in corner)].tobytes())


def _located(dataset: Any, storage: Storage) -> tuple[Storage, str]:
    if dataset.dtype.hasobject:
        return storage, "values of variable length"
    if not can_undo(dataset, storage.filters):
        return storage, "a filter whose settings cannot be copied"
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True) or dataset.dtype.subdtype:
        return storage, "a type that must be converted"
    if not dataset.size:
        return storage, "empty arrays"
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        if offset is None or not dataset.id.get_storage_size():
            return storage, "compact or unwritten data"
        return storage._replace(chunks=np.array([[offset, dataset.nbytes, 0]]), contiguous=True), ""
    if dataset.file.userblock_size:  # HDF5's versions disagree on whether a chunk's offset includes it
        return storage, "chunks behind a user block"
    found = _chunk_table(dataset)
    if found is None:
        return storage, "hardly any written chunks"
    return storage._replace(chunks=found, fill=_fill_value(dataset, found)), ""


def storage_of(dataset: Any, source: MeteredFile) -> tuple[Storage, str]:
    """Return how a dataset is stored, and why only h5py can read it, where that is so."""
    if dataset.is_virtual or dataset.external:
        raise UsageError(
            f"the dataset {dataset.name} in {source.path} lies in raw files, or is a virtual dataset within another "
            "or among several. Name the files that hold its data, or copy it with h5repack."
        )
    check_filters(dataset, source.path)
    elements = max(dataset.size or 0, math.prod(dataset.chunks or ()))
    check_expansion(source.path, int(elements) * dataset.dtype.itemsize, source.size)
    filters = filters_of(dataset)
    storage, obstacle = _located(dataset, Storage(dataset.name, dataset.chunks or dataset.shape or (), filters, None))
    if storage.chunks is not None:
        offsets, sizes, _ = storage.chunks.T
        if offsets.min() <= 0 or sizes.min() < 0 or (offsets + sizes).max() > source.size:
            raise damaged(source.path, source.size, f"it ends before the data of {storage.key} does")
    return storage, obstacle


def joined_storage(parts: list[Any], source: MeteredFile) -> tuple[Storage, str]:
    """As `storage_of`, for samples that are spread over several datasets.

    The datasets are described as a single one with an extra axis after that of the samples.
    """
    stored, obstacles = zip(*(storage_of(part, source) for part in parts), strict=True)
    depth, *tile = stored[0].chunk
    names = tuple(part.name for part in parts)
    fills = {part.fill for part in stored if part.fill}
    storage = Storage(names[0], (depth, 1, *tile), stored[0].filters, None, fill=max(fills, default=()), parts=names)
    if any(obstacles) or len({(part.chunk, part.filters) for part in stored}) > 1 or len(fills) > 1:
        return storage, max(obstacles) or "datasets that are stored differently"
    layers = -(-len(parts[0]) // depth)
    chunks = np.stack([part.chunks.reshape(layers, -1, 3) for part in stored], 1).reshape(-1, 3)
    return storage._replace(chunks=chunks), ""


def h5py_warning(obstacle: str) -> tuple[str]:
    return (
        f"The HDF5 data has {obstacle}, so h5py reads it, with blocking calls on one thread at a time. "
        "The figures may show h5py's limit and not the storage's.",
    )
