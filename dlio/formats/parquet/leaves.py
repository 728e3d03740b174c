"""Converts Arrow arrays to plain bytes."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio.extras import need


@functools.cache
def arrow() -> Any:
    """Return pyarrow, with `pyarrow.parquet` loaded."""
    package = need("pyarrow", "Parquet")
    need("pyarrow.parquet", "Parquet")
    return package


class Leaf(NamedTuple):
    """A column, or a member of a nested column, that holds values and no further members."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None  # of one row's values; None if rows differ in length

    @property
    def row_bytes(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape) * self.dtype.itemsize


def _storage_type(kind: Any) -> Any:
    while isinstance(kind, arrow().BaseExtensionType):
        kind = kind.storage_type
    return kind


def _is_variable_length(kind: Any) -> bool:
    return kind.num_buffers != 2 or str(kind).endswith("_view")


def _dtype(kind: Any) -> np.dtype[Any]:
    types = arrow().types
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}")  # dates and times become their integer counts


def leaves_of(name: str, kind: Any, shape: tuple[int, ...] | None = ()) -> Iterator[Leaf]:
    """Yield the leaves of an Arrow type, in the order of Parquet's columns."""
    types = arrow().types
    kind = _storage_type(kind)
    if types.is_dictionary(kind):
        yield from leaves_of(name, kind.value_type, shape)
    elif types.is_struct(kind):
        for member in kind:
            yield from leaves_of(f"{name}.{member.name}", member.type, shape)
    elif kind.num_fields:
        fixed = shape is not None and types.is_fixed_size_list(kind)
        yield from leaves_of(name, kind.field(0).type, (*(shape or ()), kind.list_size) if fixed else None)
    elif types.is_null(kind):
        yield Leaf(name, np.dtype(np.uint8), (0,))
    elif _is_variable_length(kind):
        yield Leaf(name, np.dtype(np.uint8), None)
    elif types.is_fixed_size_binary(kind) or types.is_decimal(kind):
        yield Leaf(name, np.dtype(np.uint8), None if shape is None else (*shape, kind.byte_width))
    else:
        yield Leaf(name, _dtype(kind), shape)


def _bits(buffer: Any, array: Any) -> Bytes:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little")[array.offset : array.offset + len(array)]


def _offsets(array: Any, rows: Ints | None) -> Ints:
    offsets = np.frombuffer(array.buffers()[1] or bytes(4), np.int32)[array.offset : array.offset + len(array) + 1]
    return (offsets if rows is None else offsets[rows]).astype(np.int64)


def _nulls(count: int, dtype: np.dtype[Any]) -> Bytes:
    return np.full(count // dtype.itemsize, np.nan if dtype.kind == "f" else 0, dtype).view(np.uint8)


def _values(array: Any, leaves: Iterator[Leaf], rows: Ints | None) -> Iterator[tuple[Leaf, Bytes, Ints | None]]:
    """Yield each leaf of an array, with its bytes and the bounds of its rows in them.

    Inside a list, `rows` gives the element at which each row begins. Outside, it is None: each element is a row.
    """
    types = arrow().types
    kind = array.type
    if isinstance(kind, arrow().BaseExtensionType):
        yield from _values(array.storage, leaves, rows)
    elif kind.num_fields:
        members = array.flatten() if types.is_struct(kind) else [array.values]
        for member in members:
            yield from _values(member, leaves, rows if types.is_struct(kind) else _offsets(array, rows))
    elif (leaf := next(leaves)).row_bytes == 0:
        yield leaf, np.empty(0, np.uint8), None
    elif _is_variable_length(kind):
        yield leaf, np.frombuffer(array.buffers()[2] or b"", np.uint8), _offsets(array, rows)
    else:
        width = max(1, kind.bit_width // 8)
        yield leaf, _fixed_width_bytes(array, leaf, width), None if rows is None else rows * width


def _fixed_width_bytes(array: Any, leaf: Leaf, width: int) -> Bytes:
    valid, values = array.buffers()
    if leaf.dtype == bool:
        data = _bits(values or b"", array)
    else:
        data = np.frombuffer(values or b"", np.uint8)[array.offset * width : (array.offset + len(array)) * width]
    if array.null_count:
        data = data.copy()
        data.reshape(-1, width)[_bits(valid, array) == 0] = _nulls(width, leaf.dtype)
    return data


def columns_of(arrays: list[Any], leaves: tuple[Leaf, ...]) -> list[tuple[Bytes, int | Ints]]:
    """Return the columns as `Rows` takes them. A null becomes NaN or 0, or is empty in a column of varying length."""
    columns: list[tuple[Bytes, int | Ints]] = []
    pending = iter(leaves)
    for leaf, data, bounds in (found for array in arrays for found in _values(array, pending, None)):
        width = leaf.row_bytes
        if width is None:
            assert bounds is not None
            columns.append((data, bounds))
            continue
        if bounds is not None:
            lengths = np.diff(bounds)
            data = data[bounds[0] : bounds[-1]]
            if not (full := lengths == width).all():
                if lengths[~full].any():
                    raise ValueError(f"a row of {leaf.name} is not of the column's fixed size")
                whole = _nulls(len(lengths) * width, leaf.dtype)
                whole.reshape(-1, width)[full] = data.reshape(-1, width)
                data = whole
        columns.append((data, width))
    return columns
