"""How many samples and bytes someone else's batch holds. None stands for "cannot be told".

A batch does not say which of its lengths counts samples. A list of three tensors may be three images, or the inputs,
masks and labels of many. So each part gives every count that it could stand for, and a batch is counted only where
one is left.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

from dlio._native.columns import LENGTH, WIDTH
from dlio.pipeline.batch import Batch

_MOST_PARTS = 16  # A longer list holds samples. Some methods have ten crops of each image.
_USUAL_PARTS = 3  # as in (inputs, masks, labels)
_SCALARS = (str, bytes, Number)


class _Counts(NamedTuple):
    """The numbers of samples that a part of a batch could hold, and the one that convention favours."""

    possible: frozenset[int]
    usual: int | None

    @classmethod
    def exactly(cls, count: int) -> "_Counts":
        return cls(frozenset([count]), count)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "shape") or "shape" in getattr(value, "__dict__", ())


def _axes(array: Any) -> int:
    return int(array.dim()) if getattr(array, "is_nested", False) else len(array.shape)


def _first_axis(array: Any) -> int:
    if getattr(array, "is_nested", False):  # PyTorch's ragged tensors have no shape.
        return int(array.size(0))
    return int(array.nrows() if hasattr(array, "nrows") else array.shape[0])  # TensorFlow's may not know theirs.


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (_is_array(value) and not _axes(value))


def _named_parts(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value if isinstance(value, tuple) and hasattr(value, "_fields") else None


def _kind(value: Any) -> object:
    """Return what the samples of one list have in common."""
    if _is_array(value):
        return _axes(value), getattr(value, "dtype", None)
    if isinstance(value, list | tuple):
        return list, _kind(value[0]) if value else None
    return Number if isinstance(value, Number) else type(value)


def _of_parts(parts: Iterable[Any]) -> _Counts | None:
    """Return the counts that the parts agree on. A scalar among them may mean that all is one sample."""
    told = []
    has_scalar = False
    for part in parts:
        if _is_scalar(part):
            has_scalar = True
        elif counts := _counts(part, is_whole=False):
            told.append(counts)
    if not told:
        return None
    possible = frozenset.intersection(*(counts.possible for counts in told))
    if has_scalar:
        return _Counts(possible | {1}, None) if possible else None
    usual = {counts.usual for counts in told} & possible
    return _Counts(possible, usual.pop() if len(usual) == 1 else None)


def _usual_count(members: Sequence[Any], as_parts: int | None, *, is_whole: bool) -> int | None:
    """Return what a list of like members counts by convention, where it could hold samples or parts."""
    first = members[0]
    if is_whole and isinstance(members, tuple):
        return as_parts if len(members) <= _USUAL_PARTS else None
    while isinstance(first, list) and first:
        first = first[0]
    if _is_array(first):  # PyTorch collates the parts of a sample into a list of tensors.
        return None if type(first).__module__.startswith("torch") else len(members)
    return None if is_whole and 1 < len(members) <= _USUAL_PARTS else len(members)


def _of_sequence(members: Sequence[Any], *, is_whole: bool) -> _Counts | None:
    kinds = {_kind(member) for member in members[:_MOST_PARTS] if member is not None} - {(list, None)}
    if len(kinds) > 1:
        return _of_parts(members) if len(members) <= _MOST_PARTS else None
    as_parts = _of_parts(members) if len(members) <= _MOST_PARTS else None
    if not as_parts or not as_parts.possible:
        return _Counts.exactly(len(members))
    return _Counts(as_parts.possible | {len(members)}, _usual_count(members, as_parts.usual, is_whole=is_whole))


def _counts(value: Any, *, is_whole: bool) -> _Counts | None:
    if isinstance(value, Batch):
        return _Counts.exactly(len(value))
    if _is_array(value):
        return _Counts.exactly(_first_axis(value) if _axes(value) else 1)
    if hasattr(value, "batch_sizes"):  # PyTorch's PackedSequence
        return _Counts.exactly(int(value.batch_sizes[0]))
    if hasattr(value, "num_graphs"):  # a batch of PyTorch Geometric
        return _Counts.exactly(int(value.num_graphs))
    if (parts := _named_parts(value)) is not None:
        counts = _of_parts(parts)
        is_packed = isinstance(value, Mapping) and "position_ids" in value and counts and counts.possible == {1}
        return None if is_packed else counts  # Hugging Face packs a batch's samples into one row.
    return _of_sequence(value, is_whole=is_whole) if isinstance(value, list | tuple) else None


def count_samples(batch: Any, sizes: Sequence[int] | None = None) -> int | None:
    """`sizes` are those that the batch can have, where it says so."""
    try:
        counts = _counts(batch, is_whole=True)
    except Exception:  # The batch may be of any library, and its attributes may raise anything.
        return None
    if counts is None:
        return None
    possible = {count for count in counts.possible if sizes is None or count in sizes}
    if len(possible) == 1:
        return possible.pop()
    if counts.usual in possible:
        return counts.usual
    return max(sizes) if sizes and max(sizes) in possible and possible <= {1, max(sizes)} else None


def _bytes_of(value: Any) -> int | None:
    if isinstance(value, Batch):
        return int(value._table[:, LENGTH::WIDTH].sum())
    if isinstance(value, bytes | bytearray):
        return len(value)
    parts = value if isinstance(value, list | tuple) else _named_parts(value)
    if parts is not None:
        total = 0
        for part in parts:
            if (size := _bytes_of(part)) is None:
                return None
            total += size
        return total
    if hasattr(value, "dense_shape") or "sparse" in str(getattr(value, "layout", "")):
        return None  # Its shape would give the size of a dense tensor.
    if getattr(value, "is_nested", False):
        return int(value.numel() * value.element_size())
    value = getattr(value, "flat_values", value)  # of TensorFlow's ragged tensors
    dtype = getattr(value, "dtype", None)
    if getattr(dtype, "is_numeric", False):  # TensorFlow has no nbytes.
        return int(math.prod(value.shape) * value.dtype.size)
    size = None if getattr(dtype, "hasobject", False) else getattr(value, "nbytes", None)
    return size if isinstance(size, int) else None


def count_bytes(batch: Any) -> int | None:
    try:
        return _bytes_of(batch)
    except Exception:  # The batch may be of any library, and its attributes may raise anything.
        return None
