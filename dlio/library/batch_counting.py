"""How many samples and bytes someone else's batch holds. None stands for "cannot be told"."""

import math
from collections.abc import Mapping
from typing import Any

from dlio._native.columns import LENGTH, WIDTH
from dlio.pipeline.batch import Batch


def count_samples(batch: Any) -> int | None:
    """An array counts by its first axis, a tuple or a mapping by what its members agree on, a list by its length."""
    if isinstance(batch, Batch):
        return len(batch)
    if (shape := getattr(batch, "shape", None)) is not None:
        return 1 if not len(shape) else None if shape[0] is None else int(shape[0])
    if isinstance(batch, Mapping | tuple):
        counts = set(map(count_samples, batch.values() if isinstance(batch, Mapping) else batch)) - {None}
        return counts.pop() if len(counts) == 1 else None
    return _count_list(batch) if isinstance(batch, list) else None


def _count_list(batch: list[Any]) -> int | None:
    """A list usually holds samples, but PyTorch collates (x, y) into the list [xs, ys]."""
    if 1 < len(batch) < 4 and all(isinstance(member, Mapping | tuple) for member in batch):
        texts = all(isinstance(member, tuple) and all(isinstance(x, str) for x in member) for member in batch)
        if {len(member) if texts else count_samples(member) for member in batch} - {None, len(batch)}:
            return None  # a few samples, or the collated parts of many
    if not any(len(getattr(member, "shape", ())) for member in batch[:2]):
        return len(batch)
    kinds = {(len(getattr(member, "shape", ())), getattr(member, "dtype", None)) for member in batch}
    if len(kinds) > 1:
        return count_samples(tuple(batch))
    if not type(batch[0]).__module__.startswith("torch") or (rows := count_samples(tuple(batch))) is None:
        return len(batch)
    return rows if len(batch) in (1, rows) else None


def count_bytes(batch: Any) -> int | None:
    if isinstance(batch, Batch):
        return int(batch._table[:, LENGTH::WIDTH].sum())
    if isinstance(batch, bytes | bytearray):
        return len(batch)
    if isinstance(batch, Mapping | tuple | list):
        total = 0
        for member in batch.values() if isinstance(batch, Mapping) else batch:
            if (size := count_bytes(member)) is None:
                return None
            total += size
        return total
    dtype = getattr(batch, "dtype", None)
    if getattr(dtype, "is_numeric", False) and None not in (shape := tuple(batch.shape)):  # TensorFlow has no nbytes
        return int(math.prod(shape) * batch.dtype.size)
    size = None if getattr(dtype, "hasobject", False) else getattr(batch, "nbytes", None)
    return size if isinstance(size, int) else None
