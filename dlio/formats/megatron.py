"""Megatron's indexed dataset: NAME.bin holds bare tokens, and NAME.idx says where each sequence of them lies."""

import os
import struct
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.errors import DlioError, UsageError, damaged
from dlio.formats.base import FileLayout, Index, Layouts, OffsetIndex
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the type's code, sequences, and bounds of documents
_FAIRSEQ_HEADER_BYTES = _HEADER.size - 8  # fairseq, from which the format comes, has no documents.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_TYPES = _MEGATRON_TYPES | {9: "<u4", 10: "<u8"}  # as fairseq adds them
_CODES = {np.dtype(name): code for code, name in _MEGATRON_TYPES.items()}
_LENGTH = np.dtype("<i4")
_POINTER = np.dtype("<i8")
_ENTRY_BYTES = _LENGTH.itemsize + _POINTER.itemsize
_ENTRIES_AT_ONCE = 1 << 17


class _Table(NamedTuple):
    """The lengths of the sequences, from `start` in an index file, and after them their offsets."""

    file: MeteredFile
    start: int
    sequences: int
    dtype: np.dtype[Any]

    def lengths(self) -> Iterator[Ints]:
        """Yield the lengths in tokens, a block at a time."""
        for first in range(0, self.sequences, _ENTRIES_AT_ONCE):
            size = min(_ENTRIES_AT_ONCE, self.sequences - first) * _LENGTH.itemsize
            yield self.file.read_at(self.start + first * _LENGTH.itemsize, size).view(_LENGTH).astype(np.int64)

    def entries(self, data: MeteredFile) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield the first row of each block, and its sequences' offsets and sizes. All of them lie within `data`."""
        pointers = self.start + self.sequences * _LENGTH.itemsize
        for first, lengths in zip(range(0, self.sequences, _ENTRIES_AT_ONCE), self.lengths(), strict=True):
            starts = self.file.read_at(pointers + first * _POINTER.itemsize, lengths.nbytes).view(_POINTER)
            sizes = lengths * self.dtype.itemsize
            for row in (np.flatnonzero((starts < 0) | (sizes < 0))[:1] + first).tolist():
                offset = self.start + row * _LENGTH.itemsize if sizes[row - first] < 0 else pointers + row * 8
                raise damaged(self.file.path, offset, f"its sequence {row} has a negative length or offset")
            for row in np.flatnonzero(sizes > data.size - starts)[:1].tolist():
                what = f"its sequence {first + row} has {sizes[row]} bytes from offset {starts[row]}"
                raise damaged(data.path, data.size, f"it ends there, and {self.file.path} says that {what}")
            yield first, starts, sizes


def index_path(path: str) -> str:
    return os.path.splitext(path)[0] + ".idx"


def _read_table(index: MeteredFile, data_bytes: int) -> _Table:
    head = index.read_at(0, _HEADER.size).tobytes()
    if not head.startswith(MAGIC) or len(head) < _FAIRSEQ_HEADER_BYTES:
        raise damaged(index.path, 0, "it does not begin as Megatron's index does")
    _, version, code, count, documents = _HEADER.unpack(head.ljust(_HEADER.size, b"\0"))
    if version != 1 or code not in _TYPES:
        raise damaged(index.path, len(MAGIC), f"it has the version {version} and the type {code}, which are not known")
    expected = _HEADER.size + count * _ENTRY_BYTES + documents * 8
    if index.size in (expected, expected + count):  # A multimodal index ends with a byte for each sequence's mode.
        start = _HEADER.size
    elif index.size == _FAIRSEQ_HEADER_BYTES + count * _ENTRY_BYTES:
        start = _FAIRSEQ_HEADER_BYTES
    else:
        raise damaged(index.path, min(index.size, expected), f"it has {index.size} bytes, and should have {expected}")
    table = _Table(index, start, count, np.dtype(_TYPES[code]))
    if table.dtype.kind == "f":  # Releases disagree on which code is which float, so the data's size decides.
        values = sum(int(lengths.sum()) for lengths in table.lengths())
        width = 8 if data_bytes == 8 * values else 4 if data_bytes == 4 * values else table.dtype.itemsize
        return table._replace(dtype=np.dtype(f"<f{width}"))
    return table


def layout_of(data: MeteredFile, index: MeteredFile) -> FileLayout:
    """Return the layout of a pair, in one pass. Tables are made only from the first block that needs them."""
    table = _read_table(index, data.size)
    layout = FileLayout(table.sequences, dtype=table.dtype)
    end = 0  # of the sequences so far, if they lay end to end
    for first, starts, sizes in table.entries(data):
        if not first:
            layout.start = int(starts[0])
            layout.stride = int(sizes[0])
            end = layout.start
        ends = end + np.cumsum(sizes)
        has_gaps = (starts != ends - sizes).any()
        if layout.bounds is None and (has_gaps or (sizes != layout.stride).any()):
            layout.bounds = np.empty(table.sequences + 1, np.int64)
            layout.bounds[: first + 1] = layout.start + layout.stride * np.arange(first + 1)
            layout.stride = 0
        if layout.bounds is not None:
            layout.bounds[first + 1 :][: len(ends)] = ends
            if has_gaps and layout.detail is None:
                layout.detail = layout.bounds[:-1].copy()
        if layout.detail is not None:
            layout.detail[first:][: len(starts)] = starts
        end = int(ends[-1])
    layout.record_bytes = layout.stored_bytes / max(layout.count, 1)
    layout.passed_over_bytes = max(0, data.size - layout.stored_bytes)
    layout.holds = (f"tokens of {table.dtype}",)
    return layout


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    index = source.other(index_path(source.path))
    if index is None:
        raise DlioError(f"{index_path(source.path)} is missing, and says where the sequences lie. Restore it.")
    layout = layout_of(source, index)
    if recipe and recipe.record_dims:
        layout.shape = recipe.record_dims
    return layout


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    has_gaps = any(layout.detail is not None for layout in layouts.kinds)
    return (OffsetIndex if has_gaps else Index)(paths, file_bytes, layouts, settings)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    words = f"sequences {'end to end' if layout.detail is None else 'apart'}, as the .idx file says"
    signed = {} if layout.dtype in _CODES else {"record_element_type": f"int{8 * layout.dtype.itemsize}"}
    return Description(words, generating=signed)


class _Writer(Writer):
    """Writes the sequences end to end, and an index in which each is a document."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.suffix = ".bin"
        if recipe.dtype not in _CODES:
            names = ", ".join(dtype.name for dtype in _CODES)
            raise UsageError(f"Megatron has no {recipe.dtype}. Set dataset.record_element_type to one of: {names}.")
        largest = recipe.record_length_bytes * (2 if recipe.record_length_bytes_stdev else 1)
        if largest // recipe.dtype.itemsize >= 2**31:
            raise UsageError("a Megatron sequence has under 2**31 tokens. Lower dataset.record_length_bytes.")

    def file_bytes(self, record_bytes: float) -> float:
        return self.recipe.num_samples_per_file * (record_bytes + _ENTRY_BYTES + 8) + _HEADER.size + 8

    def read_share(self, keys: DatasetKeys) -> float:
        size = self.recipe.record_length_bytes
        return self.recipe.num_samples_per_file * size / self.file_bytes(size)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        sink.seek(self.total_size(file, range(rows.start)))
        uneven = self.recipe.record_length_bytes_stdev
        for block in self.records(file, rows, lambda _size: b"") if uneven else self.blocks(file, rows):
            sink.write(block)
        return 0

    def companions(self, path: str, file: int) -> Iterator[str]:
        yield index_path(path)

    def companion_bytes(self, file: int) -> int:
        return round(self.file_bytes(0))

    def write_companion(self, sink: Sink, file: int, number: int) -> None:
        dtype = self.recipe.dtype
        count = self.recipe.num_samples_per_file
        sink.write(_HEADER.pack(MAGIC, 1, _CODES[dtype], count, count + 1))
        for sizes in self.sample_sizes(file, range(count)):
            sink.write((sizes // dtype.itemsize).astype(_LENGTH))
        end = 0
        for sizes in self.sample_sizes(file, range(count)):
            sink.write((end + np.cumsum(sizes) - sizes).astype(_POINTER))
            end += int(sizes.sum())
        for first in range(0, count + 1, _ENTRIES_AT_ONCE):
            sink.write(np.arange(first, min(first + _ENTRIES_AT_ONCE, count + 1), dtype=_POINTER))


FORMAT = Format("Megatron", "indexed", (), _scan, _index, _Writer, _describe, index_file=index_path)
