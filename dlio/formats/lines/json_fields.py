"""Decides the type and the shape of a JSON field from all of its values."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dlio._native import jsontext
from dlio._native.columns import Ints
from dlio._native.jsontext import Delivery, Holds
from dlio.formats.lines.scanning import LineBlock

_DTYPES = {Delivery.BYTES: np.uint8, Delivery.INTEGERS: np.int64, Delivery.FLOATS: np.float64}


class FieldValues(NamedTuple):
    """What a field holds in one file."""

    holds: int  # the sum of all `Holds` that its values have
    shape: tuple[int, ...] = ()  # of its arrays, with -1 for each axis that varies
    most_numbers: int = 0  # in one value
    shapes: Ints | None = None  # where several axes vary, the shapes of all rows, end to end
    names: tuple[str, ...] = ()  # where no line has the field, those that the first line has


def _axes(holds: int) -> list[int]:
    """Return each count of axes that the values have."""
    return [axes for axes in range(jsontext.MOST_AXES + 1) if holds & Holds.NUMBERS << axes]


def _common_shape(shapes: Iterable[tuple[int, ...]], holds: int) -> tuple[int, ...]:
    """Return the shape with -1 for each axis that varies. A null or an empty list has no rows."""
    shape = [lengths[0] if len(set(lengths)) == 1 else -1 for lengths in zip(*shapes, strict=True)]
    if shape and holds & (Holds.NULL_VALUE | Holds.EMPTY_LIST):
        shape[0] = -1
    return tuple(shape)


class FieldSurvey:
    """Collects what a field holds in the lines of one file. Damaged lines are left for the reading to report."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._holds = 0
        self._blocks: list[Ints] = []  # the shapes in each block, without the axes that none of them has

    def add(self, block: LineBlock) -> None:
        holds, shapes = jsontext.survey(*block.in_utf8(), self._key)
        self._holds |= int(np.bitwise_or.reduce(holds, initial=0))
        self._blocks.append(shapes[:, : max(_axes(self._holds), default=0)].copy())

    def finish(self) -> FieldValues:
        axes = _axes(self._holds)
        if len(axes) != 1 or not axes[0]:
            return FieldValues(self._holds, most_numbers=1)
        shapes = np.concatenate([np.pad(block, ((0, 0), (0, axes[0] - block.shape[1]))) for block in self._blocks])
        filled = shapes[shapes[:, 0] > 0]
        shape = _common_shape((filled.min(axis=0).tolist(), filled.max(axis=0).tolist()), self._holds)
        most_numbers = int(filled.prod(axis=1).max())
        return FieldValues(self._holds, shape, most_numbers, shapes.reshape(-1) if shape.count(-1) > 1 else None)


class FieldType(NamedTuple):
    """How a field is delivered, in all files alike."""

    delivery: Delivery
    shape: tuple[int, ...] = (-1,)  # with -1 for each axis that varies
    most_numbers: int = 0
    note: str | None = None  # why numbers are delivered as text

    @classmethod
    def of(cls, files: Iterable[FieldValues]) -> "FieldType":
        holds = 0
        most_numbers = 0
        shapes = set[tuple[int, ...]]()
        for values in files:
            holds |= values.holds
            most_numbers = max(most_numbers, values.most_numbers)
            if _axes(values.holds):
                shapes.add(values.shape)
        axes = _axes(holds)
        if holds & Holds.EMPTY_LIST and axes in ([], [0]):
            axes.append(1)
        if not axes:
            return cls(Delivery.BYTES)
        if len(axes) > 1 or holds & (Holds.STRING | Holds.OTHER):
            return cls(Delivery.BYTES, note="its values are not all numbers of 64 bits, in regular lists of one depth")
        floats = holds & Holds.FRACTION or (axes == [0] and holds & Holds.NULL_VALUE)
        if floats and holds & Holds.WIDE_INTEGER:
            return cls(Delivery.BYTES, note="float64 would round its integers, and int64 cannot hold its other values")
        shape = _common_shape(shapes, holds) if shapes else (-1,)
        return cls(Delivery.FLOATS if floats else Delivery.INTEGERS, shape, most_numbers)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES[self.delivery])

    def reader(self, key: str) -> jsontext.FieldReader:
        unit_bytes = self.dtype.itemsize * math.prod(length for length in self.shape if length > 0)
        return jsontext.FieldReader(key.encode(), self.delivery, unit_bytes, not self.shape)

    def shape_in(self, values: FieldValues, row: int) -> tuple[int, ...]:
        """Return the shape of one row's value, in which one axis may be -1."""
        axes = len(self.shape)
        shape = values.shape if values.shapes is None else tuple(values.shapes[row * axes : (row + 1) * axes].tolist())
        if shape and shape[0]:
            return shape
        return (0, *(max(length, 0) for length in self.shape[1:]))
