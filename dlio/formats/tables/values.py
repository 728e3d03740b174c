"""Converts Arrow arrays to plain bytes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio.formats.tables.leaves import Leaf, arrow, is_variable_length

NO_BYTES = np.empty(0, np.uint8)


class Values(NamedTuple):
    """What one leaf holds for some rows."""

    data: Bytes
    extent: int | Ints  # the bytes of each row, or the bounds of the rows in `data`
    lists: tuple[Ints, ...] = ()  # the offsets of the lists around the values, the outermost first
    has_nulls: bool = False  # among strings, which cannot otherwise be told from empty ones


def _bits(buffer: Any, array: Any) -> Bytes:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")[array.offset : array.offset + len(array)]


def _offsets(array: Any) -> Ints:
    types = arrow().types
    kind = array.type
    if not len(array):
        return np.zeros(1, np.int64)
    if types.is_fixed_size_list(kind):
        offsets: Ints = np.arange(array.offset, array.offset + len(array) + 1) * kind.list_size
        return offsets
    large = types.is_large_list(kind) or types.is_large_binary(kind) or types.is_large_string(kind)
    stored = np.frombuffer(array.buffers()[1], np.int64 if large else np.int32, array.offset + len(array) + 1)
    return stored[array.offset :].astype(np.int64)


def _with_empty_nulls(array: Any) -> tuple[Any, Ints]:
    """Return lists or strings and their offsets, without any values that lie under nulls."""
    offsets = _offsets(array)
    if array.null_count:
        lengths = np.diff(offsets) * _bits(array.buffers()[0], array)
        if lengths.sum() != offsets[-1] - offsets[0]:
            array = array.drop_null()
            offsets = np.cumsum(np.concatenate((_offsets(array)[:1], lengths)))
    return array, offsets


def nulls(count: int, dtype: np.dtype[Any]) -> Bytes:
    """Return `count` bytes of what stands for a null."""
    return np.full(count // dtype.itemsize, np.nan if dtype.kind == "f" else 0, dtype).view(np.uint8)


def _fixed_width_bytes(array: Any, leaf: Leaf, width: int) -> Bytes:
    valid, values = array.buffers()
    if leaf.dtype == bool:
        data = _bits(values or b"", array)
    else:
        data = np.frombuffer(values or b"", np.uint8)[array.offset * width : (array.offset + len(array)) * width]
    if array.null_count:
        data = data.copy()
        data.reshape(-1, width)[_bits(valid, array) == 0] = nulls(width, leaf.dtype)
    return data


def _walk(array: Any, leaves: Iterator[Leaf], rows: Ints | None, lists: tuple[Ints, ...]) -> Iterator[Values]:
    """Yield the values of each leaf of an array.

    Inside a list, `rows` gives the element at which each row begins. Outside, it is None: each element is a row.
    """
    kind = array.type
    if isinstance(kind, arrow().BaseExtensionType):
        yield from _walk(array.storage, leaves, rows, lists)
    elif arrow().types.is_struct(kind):
        for member in array.flatten():
            yield from _walk(member, leaves, rows, lists)
    elif kind.num_fields:
        array, offsets = _with_empty_nulls(array)
        yield from _walk(array.values, leaves, offsets if rows is None else offsets[rows], (*lists, offsets))
    elif (leaf := next(leaves)).row_bytes == 0:
        yield Values(NO_BYTES, 0)
    elif is_variable_length(kind):
        strings, offsets = _with_empty_nulls(array)
        data = np.frombuffer(strings.buffers()[2] or b"", np.uint8)
        yield Values(data, offsets if rows is None else offsets[rows], has_nulls=array.null_count > 0)
    else:
        width = max(1, kind.bit_width // 8)
        yield Values(_fixed_width_bytes(array, leaf, width), width if rows is None else rows * width, lists)


def _of_fixed_size(values: Values, leaf: Leaf) -> Values:
    """Fill in the null rows of a leaf whose type has a shape, and undo its permutation."""
    data, bounds, *_ = values
    width = leaf.row_bytes
    if not width or isinstance(bounds, int):
        return values
    lengths = np.diff(bounds)
    data = data[bounds[0] : bounds[-1]]
    if not (full := lengths == width).all():
        if lengths[~full].any():
            raise ValueError(f"a row of {leaf.name} is not of the column's fixed size")
        whole = nulls(len(lengths) * width, leaf.dtype)
        whole.reshape(-1, width)[full] = data.reshape(-1, width)
        data = whole
    if leaf.permutation and leaf.shape:
        tensors = data.view(leaf.dtype).reshape(-1, *leaf.shape)
        data = tensors.transpose(0, *(axis + 1 for axis in leaf.permutation)).ravel().view(np.uint8)
    return Values(data, width)


def values_of(arrays: list[Any], leaves: tuple[Leaf, ...]) -> list[Values]:
    """Return each leaf's values. A null becomes NaN or 0, or is empty in a column of varying length."""
    pending = iter(leaves)
    found = [values for array in arrays for values in _walk(array, pending, None, ())]
    return list(map(_of_fixed_size, found, leaves))
