"""Lists the arrays of an HDF5 file, and tells its coordinates from its data."""

import math
import posixpath
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from dlio.formats.hdf5.opening import Address, OpenFiles

# The attributes by which the CF conventions name the variables that describe another.
_DESCRIBING = ("bounds", "climatology", "coordinates", "grid_mapping", "cell_measures")
_ROWS_MEASURED = 8


class Array(NamedTuple):
    """What is known of a dataset before it is chosen."""

    address: Address
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    bytes: int  # before any compression. For values of variable length, an estimate.
    stored_bytes: int
    is_coordinate: bool = False


def bytes_of(value: Any) -> bytes:
    """Return a sample's bytes: an array's, a string's, or those of a row of strings end to end."""
    if isinstance(value, bytes):
        return value
    return b"".join(map(bytes_of, value.flat)) if value.dtype.hasobject else bytes(value.tobytes())


def _heap_bytes(dataset: Any) -> int:
    """Estimate what the values of variable length take, from the first few."""
    element = h5py.check_vlen_dtype(dataset.dtype)
    if element is None or dataset.is_virtual or not dataset.size:
        return 0
    if element not in (str, bytes) and np.dtype(element).hasobject:
        return 0
    if not dataset.shape:
        return len(bytes_of(dataset[...]))
    first = dataset[(slice(_ROWS_MEASURED), *[0] * (dataset.ndim - 1))]
    return len(bytes_of(first)) * int(dataset.size) // len(first)


def array_at(address: Address, dataset: Any) -> Array:
    shape = (0,) if dataset.shape is None else dataset.shape
    dtype = dataset.dtype
    heap = _heap_bytes(dataset) if dtype.hasobject else 0
    size = heap or math.prod(shape) * dtype.itemsize
    return Array(address, shape, dtype, size, heap + dataset.id.get_storage_size(), h5py.h5ds.is_scale(dataset.id))


def _named_as_coordinates(item: Any) -> Iterator[str]:
    for attribute in _DESCRIBING:
        value = item.attrs.get(attribute)
        if isinstance(value, bytes | str):
            yield from (value.decode(errors="replace") if isinstance(value, bytes) else value).split()


def _with_coordinates(files: OpenFiles, path: str, arrays: dict[str, Array]) -> dict[str, Array]:
    """Mark the arrays that others name as their bounds or coordinates."""
    owners = [Address(path, "/"), *(array.address for array in arrays.values())]
    names = {posixpath.basename(name) for owner in owners for name in _named_as_coordinates(files[owner])}
    return {
        name: array._replace(is_coordinate=True) if posixpath.basename(name) in names else array
        for name, array in arrays.items()
    }


def list_arrays(files: OpenFiles, path: str, *, follows_links: bool = True) -> dict[str, Array]:
    """Return a file's arrays by name. A soft link is another name for something, and is left out."""
    arrays: dict[str, Array] = {}
    seen: set[tuple[str, int]] = set()
    waiting = deque([("", Address(path, "/"))])
    while waiting:
        name, address = waiting.popleft()
        item = files[address]
        if isinstance(item, h5py.Dataset):
            arrays[name] = array_at(address, item)
        if not isinstance(item, h5py.Group):
            continue
        identity = (address.path, h5py.h5o.get_info(item.id).addr)
        if identity in seen:  # Links may lead back to a group.
            continue
        seen.add(identity)
        for member, link in [(member, item.get(member, getlink=True)) for member in item]:
            if isinstance(link, h5py.HardLink):
                found = Address(address.path, posixpath.join(address.name, member))
            elif isinstance(link, h5py.ExternalLink) and follows_links:
                found = files.target(address.path, link.filename, link.path)
            else:
                continue
            waiting.append((posixpath.join(name, member), found))
    has_scales = any(array.is_coordinate for array in arrays.values())
    return _with_coordinates(files, path, arrays) if has_scales else arrays
