"""Finds where each chunk of the chosen arrays lies, from the listing and from the indexes of shards."""

import math
import os
import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from dlio._native.checksum import crc32c
from dlio._native.columns import Ints
from dlio.errors import DlioError, UsageError, damaged
from dlio.formats.base import FileLayout
from dlio.formats.format import Arrangement, StoreFiles
from dlio.formats.limits import LARGEST_SCATTERED_BYTES, check_expansion
from dlio.formats.sample_axis import FileArray, Judgement, has_row_labels, judge
from dlio.formats.zarr.decoding import decoder_for
from dlio.formats.zarr.hierarchy import WHOLE_STORES, Node, choose_arrays, find_arrays, names_of
from dlio.formats.zarr.metadata import Array, Sharding, array_of, parsing
from dlio.storage.metered_file import MeteredFile
from dlio.units import format_bytes
from dlio.workload.keys.dataset import DatasetKeys

ABSENT = -1  # in place of a chunk's file
_ENTRY_BYTES = 16  # in a shard's index
# An array may have so many chunks, and more in proportion to its bytes, since each takes memory even if it is absent.
_FREE_CHUNKS = 1 << 22
_MOST_NAMES = 100
_ARRAYS_JUDGED = 256


class Loss(NamedTuple):
    """Why some chunks of a file cannot be found. Their offsets and lengths are 0."""

    offset: int
    reason: str


_EMPTY = Loss(0, "it is empty")


class ShardIndex(NamedTuple):
    """The offset and length of each chunk of a shard. Both are -1 for one that is absent."""

    entries: Ints
    loss: Loss | None = None


class StoredArray(NamedTuple):
    """An array that holds samples. A layer is the chunks that one sample crosses, and `depth` samples share it."""

    array: Array
    axis: int | None  # the one that counts the samples. None: the array is one sample.
    chunks: Ints  # the file, offset and length of each, by layer and then in C order
    stored_bytes: int
    absent: int
    names: tuple[str, ...]  # of the dataset's arrays
    shard_losses: tuple[tuple[int, Loss], ...]  # with the number of each damaged shard's file

    @property
    def depth(self) -> int:
        return 1 if self.axis is None else self.array.encoding.chunk[self.axis]

    def loss_in(self, file: int) -> Loss:
        """Return why a chunk of this file has no length."""
        return dict(self.shard_losses).get(file, _EMPTY)


class _Cells(NamedTuple):
    """The files of an array's chunks or shards, and a row with the position of each in their grid."""

    files: Ints
    positions: Ints


def _cells(files: StoreFiles, node: Node, array: Array) -> _Cells:
    axes = len(array.shape)
    key = re.escape(array.key_prefix) + re.escape(array.separator).join(["(0|[1-9][0-9]{0,17})"] * axes)
    pattern = re.compile(key if axes else re.escape(array.key_prefix[:1] or "0"))
    start = len(node.folder) + 1
    matches = ((file, pattern.fullmatch(files.paths[file], start)) for file in node.files)
    numbers = (number for file, match in matches if match for number in (file, *map(int, match.groups())))
    rows = np.fromiter(numbers, np.int64).reshape(-1, axes + 1)
    grid = array.grid(array.sharding.shape if array.sharding else array.encoding.chunk)
    rows = rows[(rows[:, 1:] < grid).all(axis=1)]  # An array that has shrunk may have left chunks beyond its edge.
    for path in files.left_out(node.folder) if len(rows) < math.prod(grid) else ():
        if pattern.fullmatch(path, start):  # It would pass for a chunk that was never written.
            raise UsageError(f"{path} is part of an array that is read, and was left out. {WHOLE_STORES}")
    return _Cells(rows[:, 0], rows[:, 1:])


def read_shard_index(source: MeteredFile, sharding: Sharding, chunks: int) -> ShardIndex:
    table_bytes = chunks * _ENTRY_BYTES
    size = table_bytes + 4 * sharding.checksum
    all_lost = np.zeros((chunks, 2), np.int64)
    if source.size < size:
        return ShardIndex(all_lost, Loss(source.size, f"it is too short for its index of {size} bytes"))
    start = 0 if sharding.index_first else source.size - size
    data = source.read_at(start, size)
    if sharding.checksum and crc32c(data[:table_bytes]).to_bytes(4, "little") != data[table_bytes:].tobytes():
        return ShardIndex(all_lost, Loss(start, "the shard's index there fails its CRC-32C checksum"))
    entries = data[:table_bytes].view(sharding.index_type).astype(np.int64).reshape(-1, 2)
    offsets, lengths = entries.T
    sound = ((offsets >= 0) & (lengths > 0) & (lengths <= source.size - offsets)) | (entries == -1).all(axis=1)
    if sound.all():
        return ShardIndex(entries)
    loss = Loss(start + int(sound.argmin()) * _ENTRY_BYTES, "the index there puts a chunk outside the shard")
    entries[~sound] = 0
    # A cut leaves an index at the start intact. What then lies at the end is no index, however sound parts of it look.
    return ShardIndex(entries if sharding.index_first else all_lost, loss)


def _shard_grid(array: Array) -> tuple[int, ...]:
    assert array.sharding
    return tuple(length // step for length, step in zip(array.sharding.shape, array.encoding.chunk, strict=True))


def _scan_shard(arrays: dict[str, Array], source: MeteredFile, *, skips_damage: bool) -> FileLayout:
    array = arrays[source.path]
    assert array.sharding
    index = read_shard_index(source, array.sharding, math.prod(_shard_grid(array)))
    if index.loss and not skips_damage:
        raise damaged(source.path, *index.loss)
    return FileLayout(0, detail=index)


def _shard_indexes(files: StoreFiles, arrays: list[Array], cells: list[_Cells]) -> dict[int, ShardIndex]:
    """Read the indexes of all shards, and return them by the numbers of their files."""
    shards = {file: array for array, own in zip(arrays, cells, strict=True) if array.sharding for file in own.files}
    if not shards:
        return {}
    by_path = {files.paths[file]: array for file, array in shards.items()}
    found = files.scan(np.array(list(shards)), partial(_scan_shard, by_path, skips_damage=files.skips_damage))
    return {int(file): layout.detail for file, layout in zip(shards, found, strict=True)}


def _chunk_table(files: StoreFiles, array: Array, cells: _Cells, indexes: dict[int, ShardIndex]) -> Ints:
    """Return the file, offset and length of each chunk, in the shape of their grid."""
    table = np.zeros((*array.grid(array.encoding.chunk), 3), np.int64)
    table[..., 0] = ABSENT
    if not array.sharding:
        rows = np.column_stack((cells.files, np.zeros_like(cells.files), files.sizes[cells.files]))
        empty = cells.files[rows[:, 2] == 0]
        if len(empty) and not files.skips_damage:
            raise damaged(files.paths[int(empty[0])], *_EMPTY)
        if len(rows):
            table[tuple(cells.positions.T)] = rows
        return table
    inner = _shard_grid(array)
    for file, corner in zip(cells.files.tolist(), (cells.positions * inner).tolist(), strict=True):
        part = table[tuple(slice(start, start + length) for start, length in zip(corner, inner, strict=True))]
        entries = indexes[file].entries.reshape(*inner, 2)[tuple(map(slice, part.shape[:-1]))]
        part[..., 0] = np.where(entries[..., 0] < 0, ABSENT, file)
        part[..., 1:] = entries.clip(0)
    return table


def _judged(nodes: list[Node], chosen: list[Node], arrays: list[Array]) -> Judgement:
    """Return whether several arrays are each plainly one picture or volume. Refuse those that may be."""
    shapes = defaultdict(list)
    for node in nodes:
        shapes[os.path.dirname(node.folder)].append(node.shape)
    judged = []
    for node, array in list(zip(chosen, arrays, strict=True))[:: 1 + len(chosen) // _ARRAYS_JUDGED]:
        labelled = node.root is not None and has_row_labels(node.shape, shapes[os.path.dirname(node.folder)])
        judged.append(FileArray(node.root or node.folder, node.shape, array.dtype, labelled))
    return judge(judged) if len(chosen) > 1 else Judgement(whole=False)


def _sample_axis(node: Node, stated: int | str | None) -> int | None:
    if stated == "file" or not (node.shape or stated):
        return None
    if not -len(node.shape) <= int(stated or 0) < len(node.shape):
        raise UsageError(f"dataset.sample_axis is {stated}, but the array {node.folder} has the shape {node.shape}.")
    return int(stated or 0) % len(node.shape)


def _checked_array(files: StoreFiles, node: Node) -> Array:
    with parsing(files.paths[node.file]):
        array = array_of(node.document)
        decoder_for(array.encoding, verify=True)
    check_expansion(node.folder, max(node.size.bytes, array.encoding.chunk_bytes), node.stored_bytes)
    chunks = math.prod(max(1, length) for length in array.grid(array.encoding.chunk))
    if chunks > _FREE_CHUNKS + node.stored_bytes:
        raise DlioError(f"{node.folder} has {chunks:,} chunks, and is too empty to test storage with.")
    return array


def _layout(
    node: Node, array: Array, table: Ints, axis: int | None, names: tuple[str, ...], losses: dict[int, Loss]
) -> FileLayout:
    shape = list(array.shape)
    count = 1 if axis is None else shape.pop(axis)
    size = math.prod(shape) * array.dtype.itemsize
    if not count:
        return FileLayout(0)
    if not size:
        raise UsageError(f"the array {node.folder} has the shape {array.shape}, so its samples are empty.")
    layers = table[None] if axis is None else np.moveaxis(table, axis, 0)
    chunks = np.ascontiguousarray(layers).reshape(len(layers), -1, 3)
    absent = int((chunks[..., 0] == ABSENT).sum())
    stored = StoredArray(array, axis, chunks, int(chunks[..., 2].sum()), absent, names, tuple(losses.items()))
    if min(stored.depth, count) * size > LARGEST_SCATTERED_BYTES:
        raise UsageError(
            f"the chunks that one sample of {node.folder} crosses hold over {format_bytes(LARGEST_SCATTERED_BYTES)}. "
            "Set dataset.sample_axis to an axis on which its chunks are short."
        )
    layout = FileLayout(count, 0, size, record_bytes=size, decoded_bytes=size, dtype=array.dtype, shape=tuple(shape))
    layout.key = node.name
    layout.holds = (f"values of {array.dtype}",)
    layout.detail = stored
    return layout


def _absence_notes(layouts: list[FileLayout]) -> tuple[str, ...]:
    stored = [layout.detail for layout in layouts if layout.count]
    absent = sum(one.absent for one in stored)
    chunks = sum(one.chunks.size // 3 for one in stored)
    if not absent:
        return ()
    return (
        f"{absent:,} of the {chunks:,} chunks of the Zarr data ({absent / chunks:.0%}) are absent. Their samples are "
        "the fill value and cost the storage nothing, so only io.bytes_read says what it delivered.",
    )


def arrange(files: StoreFiles, keys: DatasetKeys) -> Arrangement:
    """Put the metadata of the chosen arrays first, to stand for their samples.

    That of the other arrays follows, so that a chunk's file has the same number whichever key is chosen.
    """
    place = keys.data_folder
    nodes = find_arrays(files, place)
    if not any(node.files for node in nodes):
        raise UsageError(f"{place} holds no chunk. {WHOLE_STORES}")
    chosen = choose_arrays(nodes, keys, place)
    leading = np.array(list(dict.fromkeys(node.file for node in (*chosen, *nodes))))
    order = np.concatenate((leading, np.delete(np.arange(len(files.paths)), leading)))
    new_numbers = np.append(np.argsort(order), ABSENT)
    arrays = [_checked_array(files, node) for node in chosen]
    cells = [_cells(files, node, array) for node, array in zip(chosen, arrays, strict=True)]
    indexes = _shard_indexes(files, arrays, cells)
    names = names_of(nodes)[:_MOST_NAMES]
    axis = keys.sample_axis
    notes: tuple[str, ...] = ()
    if axis is None and (keys.num_samples_per_file or 1) == 1:
        whole, notes = _judged(nodes, chosen, arrays)
        axis = "file" if whole else None
    layouts = []
    for node, array, own in zip(chosen, arrays, cells, strict=True):
        table = _chunk_table(files, array, own, indexes)
        table[..., 0] = new_numbers[table[..., 0]]
        shards = own.files.tolist() if array.sharding else []
        losses = {int(new_numbers[file]): loss for file in shards if (loss := indexes[file].loss)}
        layouts.append(_layout(node, array, table, _sample_axis(node, axis), names, losses))
    read_bytes = sum(int(files.sizes[own.files].sum()) for own in cells)
    layouts[0].passed_over_bytes = sum(node.stored_bytes for node in nodes) - read_bytes
    layouts[0].notes = notes + _absence_notes(layouts)
    return Arrangement(order, layouts)
