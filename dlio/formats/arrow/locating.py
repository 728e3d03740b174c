"""Finds the range of each row in its buffer, from offsets and bitmaps alone. No values are read."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.formats.arrow.batches import StoredBatch
from dlio.formats.arrow.buffers import PREFIX_BYTES, decompressed, stated_size
from dlio.formats.arrow.groups import BatchGroups, RowRanges
from dlio.formats.arrow.messages import IpcFile
from dlio.formats.arrow.schema import NodePath
from dlio.formats.base import running_total
from dlio.formats.limits import check_expansion
from dlio.formats.tables.leaves import Leaf
from dlio.formats.tables.measuring import Measured, decoded_bytes, no_sizes


class _Located(NamedTuple):
    """The rows of one leaf in one batch."""

    start: int  # of the buffer of values, in the file
    extent: int | Ints  # the bytes of each row, or the bounds of the rows in that buffer
    lists: tuple[Ints, ...]  # the offsets of the lists around the values, the outermost first


def _read_buffer(file: IpcFile, buffer: tuple[int, int], codec: int) -> Any:
    data = file.read(*buffer)
    source = file.source
    return decompressed(data, codec, lambda size: check_expansion(source.path, size, source.size)) if codec else data


def _decompressed_size(file: IpcFile, buffer: tuple[int, int], codec: int) -> int:
    start, length = buffer
    if not codec or not length:
        return length
    size = stated_size(file.read(start, min(length, PREFIX_BYTES)))
    check_expansion(file.source.path, size, file.source.size)
    return length - PREFIX_BYTES if size < 0 else size


def _offsets(buffer: Any, length: int, width: int, limit: int) -> Ints:
    """Return the offsets of an array of lists or strings, which must ascend from 0 or more to `limit` or less."""
    if not length:
        return np.zeros(1, np.int64)
    if (length + 1) * width > len(buffer):
        raise ValueError("a buffer of offsets is too short")
    offsets = np.frombuffer(buffer, f"<i{width}", length + 1).astype(np.int64)
    if offsets[0] < 0 or offsets[-1] > limit or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("its offsets do not ascend within their values")
    return offsets


def _nulls_are_empty(bitmap: Any, bounds: Ints) -> bool:
    length = len(bounds) - 1
    if 8 * len(bitmap) < length:
        raise ValueError("a bitmap is too short")
    valid = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=length, bitorder="little")
    return not np.diff(bounds)[valid == 0].any()


def _locate(file: IpcFile, batch: StoredBatch, path: NodePath) -> _Located | None:
    """Return where a leaf's rows lie, or None if they need decoding. It goes from the values up to the column."""
    values = batch.arrays[path[-1].number].buffers[-1]
    extent: int | Ints = 1  # of the elements that the node holds, which at first are bytes
    elements = _decompressed_size(file, values, batch.codec)
    lists: list[Ints] = []
    for node in reversed(path):
        stored = batch.arrays[node.number]
        if node.kind in ("binary", "list"):
            offsets = _offsets(_read_buffer(file, stored.buffers[1], batch.codec), stored.length, node.size, elements)
            extent = offsets * extent if isinstance(extent, int) else extent[offsets]
            lists += [offsets] * (node.kind == "list")
        else:
            step = 1 if node.kind == "struct" else node.size
            if stored.length * step > elements:
                raise ValueError("an array is shorter than its rows")
            extent = extent * step if isinstance(extent, int) else extent[np.arange(stored.length + 1) * step]
            lists += [np.array([0, step])] * (node.kind == "fixed_list")
        if stored.null_count:
            bitmap = _read_buffer(file, stored.buffers[0], batch.codec)
            if isinstance(extent, int) or not _nulls_are_empty(bitmap, extent):
                return None
        elements = stored.length
    return _Located(values[0], extent, tuple(reversed(lists)))


def _may_be_plain(leaf: Leaf, path: NodePath) -> bool:
    return leaf.is_null or (path[-1].kind in ("fixed", "binary") and not leaf.permutation)


def by_locating(file: IpcFile, groups: BatchGroups) -> Measured | None:
    """Measure the leaves and note the ranges of uncompressed rows, or return None if a leaf needs decoding."""
    if not all(map(_may_be_plain, groups.leaves, groups.paths)):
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
    check_expansion(file.source.path, decoded_bytes(groups, sizes), file.source.size)
    if groups.codec != "none":
        return Measured(groups, sizes)
    several = len(groups.leaves) > 1 and sizes
    bounds = np.stack([running_total(one.lengths()) for one in sizes.values()]) if several else None
    ranges = RowRanges(np.array(first_rows[:-1], np.int64), np.array(shifts, np.int64), bounds)
    return Measured(replace(groups, ranges=ranges), sizes)
