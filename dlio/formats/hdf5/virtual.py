"""Reads the mappings of a virtual dataset, and copies its rows where they are not whole rows of their sources."""

from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from dlio.errors import DlioError, UsageError
from dlio.formats.hdf5.opening import Address, OpenFiles

Box = tuple[range, ...]  # the indices that are selected on each axis


class Mapping(NamedTuple):
    """A box of a virtual dataset, and the box of a source that fills it. They agree but for axes of length 1."""

    target: Box
    source: Address
    origin: Box


def _box(space: Any, shape: tuple[int, ...]) -> Box | None:
    """Return a selection as a box, or None if it is not one."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(map(range, shape))
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    box = []
    for start, stride, count, block in zip(*space.get_regular_hyperslab(), strict=True):
        if max(count, block) >= 2**62 or (count > 1 and 1 < block != stride):  # unlimited, or in blocks with gaps
            return None
        is_spaced = block == 1 < count
        box.append(range(start, start + count * stride, stride) if is_spaced else range(start, start + count * block))
    return tuple(box)


def _long_axes(box: Box) -> list[int]:
    return [len(axis) for axis in box if len(axis) != 1]


def _fits(box: Box, shape: tuple[int, ...]) -> bool:
    return len(box) == len(shape) and all(axis[-1] < length for axis, length in zip(box, shape, strict=True) if axis)


def mappings_of(files: OpenFiles, address: Address) -> list[Mapping]:
    """Return the mappings of a virtual dataset. Every source must be there, and hold what is taken from it."""
    what = f"the virtual dataset {address.name} in {address.path}"
    irregular = UsageError(
        f"{what} is unlimited, or maps other selections than slices of one shape. "
        "Name the files that hold its data, or copy it with h5repack."
    )
    dataset = files[address]
    shape = dataset.shape
    mappings = []
    for space, file_name, name, source_space in dataset.virtual_sources():
        target = _box(space, shape)
        if not target or not _fits(target, shape):
            raise irregular
        source = files.target(address.path, file_name.replace("%%", "%"), name.replace("%%", "%"))
        found = files[source]
        if not isinstance(found, h5py.Dataset) or found.shape is None:
            raise DlioError(f"{source.name} in {source.path} is no array, and {what} takes data from it.")
        origin = _box(source_space, found.shape)
        if origin is None:
            raise irregular
        takes_all = source_space.get_select_type() == h5py.h5s.SEL_ALL
        if not _fits(origin, found.shape) or (takes_all and found.size != space.get_select_npoints()):
            raise DlioError(
                f"{source.name} in {source.path} has the shape {found.shape}, which is not what {what} takes from it. "
                "Restore the file, or make the virtual dataset again."
            )
        if _long_axes(origin) != _long_axes(target):
            raise irregular
        mappings.append(Mapping(target, source, origin))
    return mappings


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis[-1] + 1, axis.step) for axis in box)


def copied_rows(files: OpenFiles, address: Address, mappings: list[Mapping], rows: range) -> NDArray[Any]:
    """Return rows of a virtual dataset. What no mapping covers has the fill value, as between a detector's modules."""
    dataset = files[address]
    out = np.full((len(rows), *dataset.shape[1:]), dataset.fillvalue, dataset.dtype)
    for (mapped, *rest), source, origin in mappings:
        first = max(0, -((mapped.start - rows.start) // mapped.step))
        end = max(0, -((mapped.start - rows.stop) // mapped.step))
        wanted = mapped[first:end]
        if not wanted:
            continue
        box = list(origin)
        if len(mapped) > 1:
            axis = next(number for number, indices in enumerate(box) if len(indices) > 1)
            box[axis] = box[axis][first:end]
        place = out[_slices((range(wanted.start - rows.start, wanted.stop - rows.start, wanted.step), *rest))]
        place[...] = np.reshape(files[source][_slices(tuple(box))], place.shape)
    return out
