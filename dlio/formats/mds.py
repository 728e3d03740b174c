"""MosaicML's MDS. A shard has a count, the offsets of its records, JSON that names the columns, and the records."""

import json
import struct
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dlio._native.columns import AT, FILE, LENGTH, OFFSET, ROW, Bytes, Ints
from dlio._native.paths import Paths
from dlio.errors import AmbiguousArrayError, CorruptDataError, UsageError, damaged
from dlio.formats import codecs
from dlio.formats.base import BLOCK_BYTES, DecodeTask, FileLayout, Index, Layouts, differs, examples
from dlio.formats.choosing import ArraySize, choose_array
from dlio.formats.format import Description, Format, ShardList
from dlio.formats.mds_columns import (
    ARRAY_TYPES,
    SIZE,
    Column,
    arrays_of,
    head_bytes,
    parse_columns,
    value_sizes,
    values_of,
)
from dlio.formats.recipe import Recipe
from dlio.formats.writer import Writer
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.loader_settings import LoaderSettings

_LARGEST_JSON_BYTES = 16 << 20
_SAMPLED_BYTES = 128 << 10  # The records in so much of a shard's start tell which column is the large one.
_CODECS = {"gzip": "gz", "bz2": "bz2", "zstd": "zstd"}  # MDS's names, which are also the suffixes
_CODECS_NOT_READ = {".br": "Brotli", ".snappy": "Snappy"}
_VECTOR_HEAD = struct.Struct("<IBI")  # a generated vector's size, its mark for one 32-bit axis, and its length
_ONE_AXIS = 1 << 2 | 2

_Data = MeteredFile | codecs.Inflated


class _Shard(NamedTuple):
    """A shard's columns, and the one that is delivered. None is the whole record."""

    columns: tuple[Column, ...]
    chosen: int | None = None
    shapes: Ints | None = None  # of each sample, where the layout's one shape does not give them


def _read(data: _Data, offset: int, length: int) -> Bytes:
    found = data.read_at(offset, length)
    if len(found) < length:
        raise CorruptDataError(data.size, f"it ends there, and should reach offset {offset + length}")
    return found


def _read_header(data: _Data) -> tuple[Ints, tuple[Column, ...]]:
    """Return the bounds of a shard's records, and its columns."""
    count, first = _read(data, 0, 8).view(SIZE).tolist()
    table_end = SIZE.itemsize * (count + 2)
    if not 0 < first - table_end <= _LARGEST_JSON_BYTES:
        raise CorruptDataError(0, "it does not begin as an MDS shard does")
    bounds = _read(data, SIZE.itemsize, table_end - SIZE.itemsize).view(SIZE).astype(np.int64)
    for row in np.flatnonzero(np.diff(bounds) < 0)[:1].tolist():
        raise CorruptDataError(SIZE.itemsize * (row + 2), f"its record {row} ends before it begins")
    return bounds, parse_columns(_read(data, table_end, first - table_end).tobytes(), table_end)


def _records(data: _Data, bounds: Ints, first: int, about_bytes: int) -> tuple[Bytes, Ints, Ints]:
    """Read one or more records from the row `first` on. Return their bytes, and the place and length of each."""
    end = max(first + 2, int(np.searchsorted(bounds, bounds[first] + about_bytes, "right")))
    own = bounds[first:end] - bounds[first]
    return _read(data, int(bounds[first]), int(own[-1])), own[:-1], np.diff(own)


def _choose(path: str, columns: tuple[Column, ...], sizes: Ints, wanted: str | None) -> int | None:
    totals = sizes.sum(axis=0).tolist()
    by_name = {column.name: ArraySize(len(sizes), total) for column, total in zip(columns, totals, strict=True)}
    names = [column.name for column in columns]
    if wanted is not None:
        return names.index(wanted if wanted in names else choose_array(path, by_name, wanted))
    with suppress(AmbiguousArrayError):
        return names.index(choose_array(path, by_name, None))
    return None


def _all_shapes(data: _Data, bounds: Ints, shard: _Shard, dtype: np.dtype[Any]) -> Ints:
    """Read every record, for the shape that its array begins with."""
    assert shard.chosen is not None
    parts = []
    first = 0
    while first < len(bounds) - 1:
        raw, *places = _records(data, bounds, first, BLOCK_BYTES)
        try:
            values = values_of(shard.columns, shard.chosen, raw, *places)
            parts.append(arrays_of(shard.columns[shard.chosen], raw, *values, dtype).shapes)
        except CorruptDataError as error:
            raise CorruptDataError(int(bounds[first + error.piece]), error.reason) from None
        first += len(parts[-1])
    axes = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, ((0, 0), (0, axes - part.shape[1]))) for part in parts])


def layout_of(data: _Data, path: str, wanted: str | None) -> FileLayout:
    """Return the layout of a shard, or raise CorruptDataError."""
    bounds, columns = _read_header(data)
    if isinstance(data, MeteredFile) and data.size != bounds[-1]:
        raise CorruptDataError(min(data.size, int(bounds[-1])), f"it has {data.size} bytes, and not {bounds[-1]}")
    layout = FileLayout(0)
    layout.place(bounds)
    if not layout.count:
        return layout
    raw, *places = _records(data, bounds, 0, _SAMPLED_BYTES)
    framing = min(head_bytes(columns), SIZE.itemsize)  # as in a generated shard, which has one column
    arrays = None
    try:
        chosen = _choose(path, columns, value_sizes(columns, raw, *places), wanted)
        if chosen is not None and columns[chosen].shape is None:
            arrays = arrays_of(columns[chosen], raw, *values_of(columns, chosen, raw, *places), None)
    except CorruptDataError as error:
        raise CorruptDataError(int(bounds[error.piece]), error.reason) from None
    layout.detail = _Shard(columns, chosen)
    if chosen is not None:
        layout.key = columns[chosen].name
        layout.dtype = arrays.dtype if arrays else np.dtype(columns[chosen].dtype)
        layout.shape = (-1,) if (shape := columns[chosen].shape) is None else shape
    if arrays and arrays.shapes.shape[1] > 1:
        shapes = _all_shapes(data, bounds, layout.detail, arrays.dtype)
        if (shapes == shapes[0]).all():
            layout.shape = tuple(shapes[0].tolist())
        else:
            layout.detail = _Shard(columns, chosen, shapes)
    elif arrays and arrays.dtype != np.uint8:
        framing = _VECTOR_HEAD.size
    layout.record_bytes = max(0, layout.stored_bytes / layout.count - framing)
    layout.holds = (f"the columns {', '.join(column.name for column in columns)}",)
    return layout


def _scan(source: MeteredFile, keys: DatasetKeys, recipe: Recipe | None) -> FileLayout:
    for suffix, name in _CODECS_NOT_READ.items():
        if source.path.endswith(suffix):
            raise UsageError(f"{source.path} is compressed with {name}, which dlio does not read. Decompress it.")
    stream = None if source.path.endswith(".mds") else codecs.sniff(source.read_at(0, 10).tobytes())
    try:
        layout = layout_of(codecs.Inflated(source, stream) if stream else source, source.path, keys.first_key)
    except CorruptDataError as error:
        raise damaged(source.path, error.offset, error.reason, decompressed=bool(stream)) from None
    if (
        keys.decode_images
        and layout.key
        and any(one.name == layout.key and one.is_raw_pixels for one in layout.detail.columns)
    ):
        raise UsageError(
            f"{source.path} holds {layout.key} as `pil`, which is raw pixels. Unset dataset.decode_images."
        )
    layout.stream = stream
    return layout


def _whole_records(layout: FileLayout) -> FileLayout:
    shard = layout.detail and _Shard(layout.detail.columns)
    return replace(layout, dtype=np.dtype(np.uint8), shape=(-1,), key=None, detail=shard)


def _reading_of(layout: FileLayout) -> tuple[Any, ...]:
    """Return what is needed to find the sample in one of a file's records."""
    shard = layout.detail or _Shard(())
    return shard.columns, shard.chosen, layout.dtype, layout.shape == (-1,) and shard.shapes is None


def _find_samples(reading: tuple[Any, ...], raw: Bytes, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    columns, chosen, dtype, vectors = reading
    if chosen is None:
        value_sizes(columns, raw, starts, lengths)
        return starts, lengths
    values = values_of(columns, chosen, raw, starts, lengths)
    if columns[chosen].shape is not None:
        return values
    arrays = arrays_of(columns[chosen], raw, *values, dtype)
    if vectors and arrays.shapes.shape[1] > 1:
        reason = f"the array {columns[chosen].name} there has several axes, and the shard's first ones have one"
        raise CorruptDataError(0, reason, int(arrays.shapes[:, 1].argmax()))
    return arrays.starts, arrays.lengths


class _RecordIndex(Index):
    """A piece is a whole record, in which `decode` finds the column."""

    def __init__(self, paths: Paths, file_bytes: Ints, layouts: Layouts, settings: LoaderSettings) -> None:
        if len(examples(layouts, lambda layout: (layout.key,))) > 1:  # No one column is the large one in all shards.
            layouts = layouts.mapped(_whole_records, ("count", "start", "stride", "bounds"))
        super().__init__(paths, file_bytes, layouts, settings)
        numbers = {reading: number for number, reading in enumerate(dict.fromkeys(map(_reading_of, layouts)))}
        self._readings = list(numbers)
        self._reading_numbers = self.column(lambda layout: numbers[_reading_of(layout)])
        self.shapes_vary = any(layout.count and layout.detail.shapes is not None for layout in layouts.kinds)

    def shape_of(self, file: int, row: int) -> tuple[int, ...]:
        layout = self.layout(file)
        shapes = layout.detail.shapes
        return layout.shape if shapes is None else tuple(filter(None, shapes[row].tolist()))

    def decode(self, job: DecodeTask) -> None:
        numbers = self._reading_numbers[job.pieces[:, FILE]]
        for number in np.unique(numbers).tolist() if len(self._readings) > 1 else [0]:
            rows = np.flatnonzero(numbers == number)
            try:
                found = _find_samples(self._readings[number], job.raw, job.pieces[rows, AT], job.pieces[rows, LENGTH])
            except CorruptDataError as error:
                piece = int(rows[error.piece])
                raise CorruptDataError(int(job.pieces[piece, OFFSET]), error.reason, piece) from None
            job.samples[rows, AT], job.samples[rows, LENGTH] = found

    def decode_generated(self, job: DecodeTask, recipe: Recipe) -> None:
        self.decode(job)
        if found := recipe.content.compare(job.raw, job.samples):
            row, within, *values = found
            offset = int(job.pieces[row, OFFSET] + job.samples[row, AT] - job.pieces[row, AT]) + within
            reason = f"the byte there, in its sample {job.samples[row, ROW]}, {differs(*values)}"
            raise CorruptDataError(offset, reason, row)


def _describe(source: MeteredFile, layout: FileLayout, keys: DatasetKeys) -> Description:
    names = tuple(column.name for column in layout.detail.columns)
    generating: dict[str, Any] = {}
    if -1 not in layout.shape and (len(names) > 1 or not layout.shape):  # The other columns are read too.
        size = max(1, round(layout.record_bytes))
        generating = {"record_dims": [], "record_element_type": "uint8", "record_length_bytes": size}
    compression = layout.stream.codec if layout.stream else "none"
    words = f"records of {', '.join(names)}, each read whole"
    return Description(words, compression, layout.key, names, generating=generating)


def _listed_shards(text: bytes, path: str) -> list[tuple[str, ...]]:
    """Return the names of each shard in an index.json: the plain one, and any compressed one."""
    try:
        index = json.loads(text)
        shards = index.get("shards", []) if isinstance(index, dict) else []  # Anyone's file may have this name.
        forms = ((shard["raw_data"], shard.get("zip_data")) for shard in shards if shard["format"] == "mds")
        return [tuple(str(form["basename"]) for form in (plain, zipped) if form is not None) for plain, zipped in forms]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path, getattr(error, "pos", 0), f"it is no list of MDS shards ({error})") from None


class _Writer(Writer):
    """Writes one column, `data`: of bytes, or an `ndarray` where the samples have a type or a shape."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        codec = _CODECS.get(recipe.compression)
        self._compressed_suffix = f".{codec}" if codec else ""
        self.suffix += self._compressed_suffix
        if recipe.dtype not in map(np.dtype, ARRAY_TYPES.values()):
            names = ", ".join(ARRAY_TYPES.values())
            raise UsageError(f"MDS has no {recipe.dtype}. Set dataset.record_element_type to one of: {names}.")
        if recipe.dtype == np.uint8 and not recipe.record_dims:
            encoding = "bytes"
            self._head_bytes = SIZE.itemsize
        elif recipe.record_length_bytes_stdev:
            encoding = f"ndarray:{recipe.dtype.name}"
            self._head_bytes = _VECTOR_HEAD.size
        else:
            encoding = f"ndarray:{recipe.dtype.name}:{','.join(map(str, recipe.shape_in(0)))}"
            self._head_bytes = 0
        self._config = {
            "column_encodings": [encoding],
            "column_names": ["data"],
            "column_sizes": [None if self._head_bytes else recipe.record_length_bytes],
            "compression": codec,
            "format": "mds",
            "hashes": [],
            "size_limit": None,
            "version": 2,
        }
        self._json = json.dumps(self._config).encode()
        self._start = SIZE.itemsize * (recipe.num_samples_per_file + 2) + len(self._json)
        self._check_size(self.file_bytes(recipe.record_length_bytes))

    @staticmethod
    def _check_size(shard_bytes: float) -> None:
        if shard_bytes >= 2**32:
            raise UsageError("an MDS shard holds under 4 GiB. Lower dataset.num_samples_per_file, and use more files.")

    def file_bytes(self, record_bytes: float) -> float:
        return self._start + self.recipe.num_samples_per_file * (record_bytes + self._head_bytes)

    def _offset_of(self, file: int, row: int) -> int:
        return self._start + row * self._head_bytes + self.total_size(file, range(row))

    def _head(self, size: int) -> bytes:
        if self._head_bytes == _VECTOR_HEAD.size:
            value_bytes = size + _VECTOR_HEAD.size - SIZE.itemsize
            return _VECTOR_HEAD.pack(value_bytes, _ONE_AXIS, size // self.recipe.dtype.itemsize)
        return size.to_bytes(SIZE.itemsize, "little")

    def _header(self, file: int) -> Iterator[bytes]:
        count = self.recipe.num_samples_per_file
        end = self._start
        yield struct.pack("<II", count, end)
        for sizes in self.sample_sizes(file, range(count)):
            ends = end + np.cumsum(sizes + self._head_bytes)
            end = int(ends[-1])
            self._check_size(end)
            yield ends.astype(SIZE).tobytes()
        yield self._json

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        header = self._header(file) if rows.start == 0 else iter(())
        records = self.records(file, rows, self._head) if self._head_bytes else self.blocks(file, rows)
        blocks: Iterator[Bytes | bytes] = chain(header, records)
        if self.stream_compressed:
            codecs.write_compressed(sink, blocks, self.recipe.compression, self.recipe.compression_level, pool)
            return 0
        sink.seek(self._offset_of(file, rows.start) if rows.start else 0)
        for block in blocks:
            sink.write(block)
        return 0

    def shard_list(self, names: Iterable[str], sizes: Ints) -> bytes:
        count = self.recipe.num_samples_per_file
        shards = []
        for file, name in enumerate(names):
            stored = {"basename": name, "bytes": int(sizes[file]), "hashes": {}}
            forms = {"raw_data": stored, "zip_data": None}
            if self.stream_compressed:
                plain = {"basename": name.removesuffix(self._compressed_suffix), "bytes": self._offset_of(file, count)}
                forms = {"raw_data": stored | plain, "zip_data": stored}
            shards.append(json.dumps(self._config | forms | {"samples": count}))
        return f'{{"shards": [{", ".join(shards)}], "version": 2}}'.encode()


FORMAT = Format(
    "MDS",
    "indexed",
    ("zstd", "gzip", "bz2"),
    _scan,
    _RecordIndex,
    _Writer,
    _describe,
    keys_share_pieces=True,
    shard_list=ShardList("index.json", _listed_shards),
)
