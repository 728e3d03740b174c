"""DLIO's indexed binary: a file of bare samples, and two index files with their 64-bit offsets and sizes."""

from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np

from dlio._native.columns import Ints
from dlio._native.paths import Paths
from dlio.errors import DlioError, damaged
from dlio.formats.base import BLOCK_BYTES, FileLayout, Index, Layouts, OffsetIndex
from dlio.formats.format import Description, Format
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_OFFSETS = ".off.idx"
_SIZES = ".sz.idx"
_ENTRY = np.dtype("<i8")


def _companion(source: MeteredFile, suffix: str) -> MeteredFile:
    found = source.other(source.path + suffix)
    if found is None:
        raise DlioError(f"{source.path}{suffix} is missing, and says where the samples lie. Restore it.")
    if found.size % _ENTRY.itemsize:
        raise damaged(found.path, found.size, "it ends inside an entry")
    return found


def _entries(source: MeteredFile, offsets: MeteredFile, sizes: MeteredFile) -> Iterator[tuple[Ints, Ints]]:
    """Yield the offsets and sizes of the samples, a block at a time."""
    for at in range(0, offsets.size, BLOCK_BYTES):
        starts, lengths = (file.read_at(at, BLOCK_BYTES).view(_ENTRY) for file in (offsets, sizes))
        for row in np.flatnonzero((starts < 0) | (lengths < 0) | (lengths > source.size - starts))[:1].tolist():
            start = int(starts[row]) % 2**64
            length = int(lengths[row]) % 2**64
            what = f"its sample {at // _ENTRY.itemsize + row} has {length} bytes from offset {start}"
            raise damaged(source.path, source.size, f"it ends there, and its index files say that {what}")
        yield starts, lengths


def _even_layout(entries: Iterator[tuple[Ints, Ints]]) -> FileLayout | None:
    """Return the layout if the samples have one size and lie end to end, and else None. It needs no table."""
    layout = FileLayout(0)
    for starts, lengths in entries:
        if not layout.count:
            layout.start = int(starts[0])
            layout.stride = int(lengths[0])
        expected = layout.start + layout.stride * np.arange(layout.count, layout.count + len(starts))
        if (lengths != layout.stride).any() or (starts != expected).any():
            return None
        layout.count += len(starts)
    return layout


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    offsets = _companion(source, _OFFSETS)
    sizes = _companion(source, _SIZES)
    wanted = recipe.num_samples_per_file * _ENTRY.itemsize if recipe else max(offsets.size, sizes.size)
    for file in (offsets, sizes):
        if file.size != wanted:
            raise damaged(file.path, min(file.size, wanted), f"it has {file.size} bytes, and should have {wanted}")
    if recipe:
        size = source.size // recipe.num_samples_per_file
        shape = recipe.record_dims or (-1,)
        return FileLayout(recipe.num_samples_per_file, 0, size, record_bytes=size, dtype=recipe.dtype, shape=shape)
    if not wanted and source.size:
        raise damaged(offsets.path, 0, f"it is empty, and {source.path} is not")
    layout = _even_layout(_entries(source, offsets, sizes))
    if layout is None:
        starts, lengths = map(np.concatenate, zip(*_entries(source, offsets, sizes), strict=True))
        bounds = starts[0] + np.concatenate(([0], np.cumsum(lengths)))
        layout = FileLayout(len(starts), int(starts[0]), bounds=bounds)
        layout.detail = None if (starts == bounds[:-1]).all() else starts
    layout.record_bytes = layout.stored_bytes / max(layout.count, 1)
    return layout


def _index(paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> Index:
    has_gaps = any(layout.detail is not None for layout in layouts.kinds)
    return (OffsetIndex if has_gaps else Index)(paths, file_bytes, layouts, settings)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    return Description(f"samples {'end to end' if layout.detail is None else 'apart'}, as {_OFFSETS} and {_SIZES} say")


class _Writer(Writer):
    """Writes the samples end to end, and their offsets and sizes to the two index files."""

    def file_bytes(self, record_bytes: float) -> float:
        return self.recipe.num_samples_per_file * (record_bytes + 2 * _ENTRY.itemsize)

    def read_share(self, keys: DatasetKeys) -> float:
        size = self.recipe.record_length_bytes
        return self.recipe.num_samples_per_file * size / self.file_bytes(size)

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        sink.seek(rows.start * self.recipe.size_in(file))
        for block in self.blocks(file, rows):
            sink.write(block)
        return 0

    def companions(self, path: str, file: int) -> Iterator[str]:
        yield path + _OFFSETS
        yield path + _SIZES

    def write_companion(self, sink: Sink, file: int, number: int) -> None:
        size = self.recipe.size_in(file)
        count = self.recipe.num_samples_per_file
        step = BLOCK_BYTES // _ENTRY.itemsize
        for first in range(0, count, step):
            rows = np.arange(first, min(first + step, count), dtype=_ENTRY)
            sink.write(rows * size if number == 0 else np.full_like(rows, size))


FORMAT = Format("Indexed binary", "indexed", (), _scan, _index, _Writer, _describe, (_OFFSETS, _SIZES))
