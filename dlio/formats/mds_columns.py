"""The columns of an MDS record: a 32-bit size for each column that has no fixed one, and then the values."""

import json
import math
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints
from dlio.errors import CorruptDataError

SIZE = np.dtype("<u4")
# The types that an `ndarray` may have, by the code that a value begins with if its column does not say.
ARRAY_TYPES = {8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32", 33: "int32"}
ARRAY_TYPES |= {34: "float32", 64: "uint64", 65: "int64", 66: "float64"}
_ARRAY = re.compile(r"ndarray(?::(\w+)(?::(\d{1,10}(?: *, *\d{1,10}){0,31}))?)?")
_MOST_AXES = 32


class Column(NamedTuple):
    """One column. A value that is neither a number nor an array is its bytes, so a pickle is never loaded."""

    name: str
    size: int | None
    dtype: str | None = "uint8"  # None: each value begins with its type.
    shape: tuple[int, ...] | None = (-1,)  # None: each value has its shape before its data.
    is_raw_pixels: bool = False


def _column(name: Any, encoding: Any, size: Any) -> Column:
    if not isinstance(name, str) or not (size is None or (type(size) is int and 0 <= size < 2**32)):
        raise ValueError("a column's name or size is not valid")
    number = "int64" if encoding == "int" else encoding
    if number in ARRAY_TYPES.values():
        column = Column(name, size, number, ())
    elif array := _ARRAY.fullmatch(encoding):
        column = Column(name, size, array[1], tuple(map(int, array[2].split(","))) if array[2] else None)
    else:
        return Column(name, size, is_raw_pixels=encoding == "pil")
    if column.dtype not in (None, *ARRAY_TYPES.values()):
        raise ValueError(f"the encoding {encoding} is not known")
    if size != (None if column.shape is None else math.prod(column.shape) * np.dtype(column.dtype).itemsize):
        raise ValueError(f"the encoding {encoding} does not have the size {size}")
    return column


def parse_columns(text: bytes, offset: int) -> tuple[Column, ...]:
    """Return the columns that a shard's JSON declares. `offset` is where that lies."""
    try:
        config = json.loads(text)
        lists = (config[f"column_{name}"] for name in ("names", "encodings", "sizes"))
        columns = tuple(_column(*values) for values in zip(*lists, strict=True))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CorruptDataError(offset, f"the JSON there does not describe columns ({error})") from None
    if not columns:
        raise CorruptDataError(offset, "the JSON there describes no column")
    return columns


def head_bytes(columns: tuple[Column, ...]) -> int:
    """Return the bytes of a record's sizes."""
    return SIZE.itemsize * sum(column.size is None for column in columns)


def _require(holds: NDArray[np.bool_], reason: str) -> None:
    if not holds.all():
        raise CorruptDataError(0, reason, int(holds.argmin()))


def value_sizes(columns: tuple[Column, ...], data: Bytes, starts: Ints, lengths: Ints) -> Ints:
    """Return a row for each record of `data`, with the size of each value. An error's `piece` is a record's row."""
    head = head_bytes(columns)
    _require(lengths >= head, "the record there is too short for the sizes of its columns")
    sizes = np.empty((len(starts), len(columns)), np.int64)
    sizes[:] = [column.size or 0 for column in columns]
    if head:
        sizes[:, [column.size is None for column in columns]] = data[starts[:, None] + np.arange(head)].view(SIZE)
    _require(sizes.sum(axis=1) + head == lengths, "the columns of the record there do not add up to its size")
    return sizes


def values_of(columns: tuple[Column, ...], number: int, data: Bytes, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Return the place and the size of one column's value in each record."""
    sizes = value_sizes(columns, data, starts, lengths)
    return starts + head_bytes(columns) + sizes[:, :number].sum(axis=1), sizes[:, number]


class Arrays(NamedTuple):
    """Where the data of `ndarray` values lies. A row of `shapes` is padded with zeros, which no axis can be."""

    starts: Ints
    lengths: Ints
    dtype: np.dtype[Any]
    shapes: Ints


def arrays_of(column: Column, data: Bytes, starts: Ints, lengths: Ints, dtype: np.dtype[Any] | None) -> Arrays:
    """Parse values that begin with their shapes. All must have `dtype`, or else the type of the first."""
    typed = column.dtype is None
    _require(lengths > typed, f"the array {column.name} of the record there is cut short")
    if dtype is None:
        dtype = np.dtype(column.dtype or ARRAY_TYPES.get(int(data[starts[0]]), "uint8"))
    if typed:
        code = next(code for code, name in ARRAY_TYPES.items() if name == dtype.name)
        _require(data[starts] == code, f"the array {column.name} of the record there is not of {dtype}, as others are")
    marks = data[starts + typed].astype(np.int64)
    axes = marks >> 2
    widths = 1 << (marks & 3)
    heads = typed + 1 + axes * widths
    _require((axes > 0) & (axes <= _MOST_AXES) & (heads <= lengths), f"the array {column.name} there has no shape")
    shapes = np.zeros((len(starts), int(axes.max())), np.int64)
    for mark in np.unique(marks).tolist():
        rows = np.flatnonzero(marks == mark)
        width = 1 << (mark & 3)
        places = starts[rows, None] + typed + 1 + np.arange((mark >> 2) * width)
        shapes[rows, : mark >> 2] = data[places].view(f"<u{width}").astype(np.int64)
    with np.errstate(over="ignore"):  # As floats, the products cannot wrap round.
        counts = np.prod(shapes, axis=1, dtype=float, where=np.arange(shapes.shape[1]) < axes[:, None])
        fits = (counts > 0) & (shapes.min(axis=1) >= 0) & (counts * dtype.itemsize == lengths - heads)
    _require(fits, f"the array {column.name} of the record there does not fit its shape")
    return Arrays(starts + heads, lengths - heads, dtype, shapes)
