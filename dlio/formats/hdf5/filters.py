"""Undoes the filters that only HDF5 has, such as szip and its plugins, on chunks that the engine has read.

HDF5 has no call for that. So a chunk is put, as it is stored, into a dataset in memory that has the same filters, and
is read from there.
"""

import functools
import importlib
import itertools
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from dlio._native import chunks as kernel
from dlio.errors import UsageError

INSTALL_IT = "Run `pip install hdf5plugin`, or set HDF5_PLUGIN_PATH to it."

# `Storage.filters` starts with this if HDF5 undoes them. Then come the characters for the type's byte order and kind,
# the count of a chunk's axes and their lengths, and for each filter its number, flags, count of parameters, and those.
_BY_LIBRARY = -1
_MOST_IN_MEMORY = 8  # Each of these datasets holds a stored chunk.
_ERRORS = (OSError, RuntimeError, ValueError, TypeError, OverflowError)

_Filter = tuple[int, int, tuple[int, ...]]


def _pipeline_of(dataset_id: Any) -> list[_Filter]:
    properties = dataset_id.get_create_plist()
    return [properties.get_filter(step)[:3] for step in range(properties.get_nfilters())]


def _unpacked(numbers: list[int]) -> Iterator[_Filter]:
    rest = iter(numbers)
    for number in rest:
        flags = next(rest)
        yield number, flags, tuple(itertools.islice(rest, next(rest)))


def is_installed(number: int) -> bool:
    """Return whether HDF5 has a filter, once those of hdf5plugin are loaded."""
    if not h5py.h5z.filter_avail(number):
        with suppress(ImportError):
            importlib.import_module("hdf5plugin")  # importing it registers its filters
    return bool(h5py.h5z.filter_avail(number))


class _OneChunk:
    """A dataset of one chunk, in memory. Its user holds h5py's lock."""

    def __init__(self, item_bytes: int, filters: tuple[int, ...], skipped: int) -> None:
        _, order, kind, axes, *rest = filters
        chunk = tuple(rest[:axes])
        self._dtype = np.dtype(f"{chr(order)}{chr(kind)}{item_bytes}")
        self._type = h5py.h5t.py_create(self._dtype)
        self._corner = (0,) * len(chunk)
        self._skipped = skipped  # HDF5 keeps a chunk's old mask if its size stays, so each mask has its own dataset.
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_chunk(chunk)
        for number, flags, values in _unpacked(rest[axes:]):
            if not is_installed(number):  # Another process may have made the index.
                raise UsageError(f"the data needs HDF5 filter {number}, which is not installed. {INSTALL_IT}")
            properties.set_filter(number, flags, values)
        self._file = h5py.File(uuid.uuid4().hex, "w", driver="core", backing_store=False, rdcc_nbytes=0)
        self.dataset_id = h5py.h5d.create(
            self._file.id, b"chunk", self._type, h5py.h5s.create_simple(chunk), properties
        )

    def undo(self, stored: memoryview, out: memoryview) -> None:
        self.dataset_id.write_direct_chunk(self._corner, stored, self._skipped)
        if self._skipped:  # An open dataset does not see the mask that was just written.
            self.dataset_id.close()
            self.dataset_id = h5py.h5d.open(self._file.id, b"chunk")
        self.dataset_id.read(h5py.h5s.ALL, h5py.h5s.ALL, np.frombuffer(out, self._dtype), self._type)


_one_chunk = functools.lru_cache(_MOST_IN_MEMORY)(_OneChunk)


def need_library(filters: tuple[int, ...]) -> bool:
    return filters[:1] == (_BY_LIBRARY,)


def filters_of(dataset: Any) -> tuple[int, ...]:
    """Return a dataset's `Storage.filters`: their numbers if the kernel has them all, and else all that HDF5 needs."""
    pipeline = _pipeline_of(dataset.id)
    numbers = tuple(number for number, _, _ in pipeline)
    if set(numbers) <= set(kernel.FILTERS):
        return numbers
    order_and_kind = dataset.dtype.str[:2] if dataset.dtype.kind in "iuf" else "|V"
    packed = [value for number, flags, values in pipeline for value in (number, flags, len(values), *values)]
    return _BY_LIBRARY, *map(ord, order_and_kind), len(dataset.chunks), *dataset.chunks, *packed


def can_undo(dataset: Any, filters: tuple[int, ...]) -> bool:
    """Return whether chunks can be decoded away from their file. A filter may change its parameters in a new one."""
    if not need_library(filters):
        return True
    try:
        copy = _one_chunk(dataset.dtype.itemsize, filters, 0)
    except _ERRORS:
        return False
    return _pipeline_of(copy.dataset_id) == _pipeline_of(dataset.id)


def grid_of(
    shape: tuple[int, ...], chunk: tuple[int, ...], item_bytes: int, filters: tuple[int, ...], fill: tuple[int, ...]
) -> kernel.ChunkGrid:
    """Return the decoder for a `Geometry`."""
    if not need_library(filters):
        return kernel.ChunkGrid(shape, chunk, item_bytes, filters, fill=bytes(fill))

    def undo(stored: memoryview, skipped: int, out: memoryview) -> bool:
        with phil:
            dataset = _one_chunk(item_bytes, filters, skipped)
            try:
                dataset.undo(stored, out)
            except _ERRORS:
                return False
        return True

    return kernel.ChunkGrid(shape, chunk, item_bytes, (), undo, bytes(fill))
