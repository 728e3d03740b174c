"""Finds the range of each row in uncompressed buffers. It reads their offsets and bitmaps, and none of their values."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.formats.arrow.batches import StoredArray, StoredBatch
from dlio.formats.arrow.groups import BatchGroups, RowRanges
from dlio.formats.arrow.messages import IpcFile
from dlio.formats.arrow.schema import NodePath
from dlio.formats.base import running_total
from dlio.formats.tables.leaves import Leaf
from dlio.formats.tables.measuring import Measured, no_sizes


class _Located(NamedTuple):
    """The rows of one leaf in one batch."""

    start: int  # of the buffer of values, in the file
    extent: int | Ints  # the bytes of each row, or the bounds of the rows in that buffer
    lists: tuple[Ints, ...]  # the offsets of the lists around the values, the outermost first


def _offsets(file: IpcFile, stored: StoredArray, width: int, limit: int) -> Ints:
    """Return the offsets of an array of lists or strings, which must ascend from 0 or more to `limit` or less."""
    if not stored.length:
        return np.zeros(1, np.int64)
    start, size = stored.buffers[1]
    if (stored.length + 1) * width > size:
        raise ValueError("a buffer of offsets is too short")
    offsets = np.frombuffer(file.read(start, (stored.length + 1) * width), f"<i{width}").astype(np.int64)
    if offsets[0] < 0 or offsets[-1] > limit or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("its offsets do not ascend within their values")
    return offsets


def _nulls_are_empty(file: IpcFile, stored: StoredArray, extent: int | Ints) -> bool:
    if isinstance(extent, int):
        return False
    start, size = stored.buffers[0]
    if 8 * size < stored.length:
        raise ValueError("a bitmap is too short")
    valid = np.unpackbits(np.frombuffer(file.read(start, size), np.uint8), count=stored.length, bitorder="little")
    return not np.diff(extent)[valid == 0].any()


def _locate(file: IpcFile, batch: StoredBatch, path: NodePath) -> _Located | None:
    """Return where a leaf's rows lie, or None if they need decoding. It goes from the values up to the column."""
    start, size = batch.arrays[path[-1].number].buffers[-1]
    extent: int | Ints = 1  # of the elements that the node holds, which at first are bytes
    elements = size
    lists: list[Ints] = []
    for node in reversed(path):
        stored = batch.arrays[node.number]
        if node.kind in ("binary", "list"):
            offsets = _offsets(file, stored, node.size, elements)
            extent = offsets * extent if isinstance(extent, int) else extent[offsets]
            lists += [offsets] * (node.kind == "list")
        else:
            step = 1 if node.kind == "struct" else node.size
            if stored.length * step > elements:
                raise ValueError("an array is shorter than its rows")
            extent = extent * step if isinstance(extent, int) else extent[np.arange(stored.length + 1) * step]
            lists += [np.array([0, step])] * (node.kind == "fixed_list")
        if stored.null_count and not _nulls_are_empty(file, stored, extent):
            return None
        elements = stored.length
    return _Located(start, extent, tuple(reversed(lists)))


def _may_be_plain(leaf: Leaf, path: NodePath) -> bool:
    return leaf.is_null or (path[-1].kind in ("fixed", "binary") and not leaf.permutation)


def by_locating(file: IpcFile, groups: BatchGroups) -> Measured | None:
    """Measure the leaves and note the ranges of their rows, or return None if any need decoding."""
    if groups.codec != "none" or not all(map(_may_be_plain, groups.leaves, groups.paths)):
        return None
    sizes = no_sizes(groups.leaves)
    first_rows = [0]
    shifts = []
    batches = (batch for group in range(len(groups.first_rows) - 1) for batch in groups.batches(group))
    for batch in (batch for batch in batches if batch.dictionary is None):
        for number, (leaf, path) in enumerate(zip(groups.leaves, groups.paths, strict=True)):
            with file.parsing(batch.offset):
                located = _Located(batch.offset, 0, ()) if leaf.is_null else _locate(file, batch, path)
            if located is None:
                return None
            start, extent, lists = located
            start += 0 if isinstance(extent, int) else int(extent[0])
            if leaf.row_bytes is None:
                assert not isinstance(extent, int)
                shifts.append(start - sizes[number].total_bytes)
                sizes[number].add(extent, lists, has_nulls=batch.arrays[path[-1].number].null_count > 0)
            elif isinstance(extent, int) or (np.diff(extent) == leaf.row_bytes).all():
                shifts.append(start - first_rows[-1] * leaf.row_bytes)
            else:
                return None
        first_rows.append(first_rows[-1] + batch.rows)
    several = len(groups.leaves) > 1 and sizes
    bounds = np.stack([running_total(one.lengths()) for one in sizes.values()]) if several else None
    ranges = RowRanges(np.array(first_rows[:-1], np.int64), np.array(shifts, np.int64), bounds)
    return Measured(replace(groups, ranges=ranges), sizes)
