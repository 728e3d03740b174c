"""Generates Parquet with plain values and no dictionary, nulls or statistics, so that all files share one layout."""

from collections.abc import Collection
from concurrent.futures import Executor
from itertools import accumulate, pairwise
from typing import Any, get_args

import numpy as np

from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.formats.limits import LARGEST_WRITTEN_WHOLE_BYTES, MOST_SMALL_PARQUET_CHUNKS, SMALL_CHUNK_BYTES
from dlio.formats.parquet.leaves import arrow
from dlio.formats.recipe import Column, Recipe
from dlio.formats.writer import Writer
from dlio.storage.sink import Sink
from dlio.units import format_bytes
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.parquet import ColumnType, expand_columns

_USUAL_ROWS = 1024
_USUAL_GROUP_BYTES = 32 << 20
_LARGEST_CHUNK_BYTES = 2**31 - 2**20
_BUFFER_BYTES = 1 << 20
_CHUNK_OVERHEAD_BYTES = 90  # its page's header, and its entry in the footer


def wanted_names(keys: DatasetKeys) -> Collection[str] | None:
    """Return the columns that a workload reads, or None for all."""
    names = (
        [keys.first_key]
        if keys.first_key
        else [column.name for column in expand_columns(keys.parquet.columns) if column.read]
    )
    return dict.fromkeys(names) or None


def selected(leaf: str, wanted: Collection[str] | None) -> bool:
    """Return whether a leaf is wanted. The name of a nested column selects all of its members."""
    return wanted is None or any(name in wanted for name in accumulate(leaf.split("."), "{}.{}".format))


def columns_in(recipe: Recipe, file: int) -> tuple[Column, ...]:
    dtype = "binary" if recipe.dtype == np.uint8 else recipe.record_element_type
    return recipe.parquet_columns or (Column("data", dtype, recipe.size_in(file) // recipe.dtype.itemsize),)


def generated_rows(recipe: Recipe, file: int, rows: range) -> list[Bytes]:
    """Return each column's bytes, in a row for each of `rows`."""
    size = recipe.size_in(file)
    columns = columns_in(recipe, file)
    data = np.empty((len(rows), size), np.uint8)
    recipe.content.fill(data.reshape(-1), file * recipe.num_samples_per_file + rows.start, 0, size)
    parts = [
        data[:, start:end] for start, end in pairwise(accumulate((column.row_bytes for column in columns), initial=0))
    ]
    for column, part in zip(columns, parts, strict=True):
        if column.dtype == "bool":
            part &= 1
        elif column.dtype == "string":
            part[...] = (part & 63) + ord("0")
    return parts


def _stored_bytes(column: Column) -> float:
    """Estimate the bytes that one row of a column takes in the file.

    Parquet has no integers under 32 bits. It adds a length to each string, and a few bytes of levels to each list.
    """
    if column.dtype == "binary":
        return column.size
    if column.dtype == "string":
        return column.size + 4
    value_bytes = {"bool": 1 / 8, "float16": 2}.get(column.dtype, max(4, column.element.itemsize))
    level_bytes = min(column.size / 8, 5) if column.size > 1 else 0
    return column.size * value_bytes + level_bytes


def _array(column: Column, part: Bytes) -> Any:
    pa = arrow()
    rows = len(part)
    if column.dtype in ("string", "binary"):
        data = pa.py_buffer(np.ascontiguousarray(part))
        if column.dtype == "binary":
            return pa.Array.from_buffers(pa.binary(column.size), rows, [None, data])
        offsets = np.arange(rows + 1, dtype=np.int32) * column.size
        return pa.Array.from_buffers(pa.string(), rows, [None, pa.py_buffer(offsets), data])
    values = np.ascontiguousarray(part.view(column.element))
    data = pa.py_buffer(np.packbits(values, bitorder="little") if column.dtype == "bool" else values)
    kind = pa.from_numpy_dtype(column.element)
    flat = pa.Array.from_buffers(kind, values.size, [None, data])  # pyarrow.array would import pandas
    if column.size == 1 and column.dtype != "list":
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, type=pa.list_(pa.field("element", kind, False), column.size))


class ParquetWriter(Writer):
    """Writes Parquet files with pyarrow, one row group at a time."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        arrow()  # report a missing pyarrow before any folder is made
        self.splits = False
        self.stream_compressed = True
        fitting = max(1, min(_USUAL_ROWS, _USUAL_GROUP_BYTES // recipe.record_length_bytes))
        self.samples_per_chunk = min(recipe.parquet_row_group_size or fitting, recipe.num_samples_per_file)
        self._columns = columns_in(recipe, 0)
        if self._columns[0].dtype not in get_args(ColumnType):
            raise UsageError(f"Parquet has no {recipe.record_element_type}. Change dataset.record_element_type.")
        if self.samples_per_chunk * max(map(_stored_bytes, self._columns)) > _LARGEST_CHUNK_BYTES:
            raise UsageError(
                "a column would take 2 GiB in one row group. Lower its size, or dataset.parquet.row_group_size."
            )

    def check_limits(self) -> None:
        group_bytes = self.samples_per_chunk * self.recipe.record_length_bytes
        if group_bytes > LARGEST_WRITTEN_WHOLE_BYTES:
            raise UsageError(
                f"a row group would exceed {format_bytes(LARGEST_WRITTEN_WHOLE_BYTES)}. "
                "Lower dataset.parquet.row_group_size."
            )
        if self._chunks() > MOST_SMALL_PARQUET_CHUNKS and group_bytes < SMALL_CHUNK_BYTES * len(self._columns):
            raise UsageError(
                f"a file would have {self._chunks():,} column chunks, beyond the limit of "
                f"{MOST_SMALL_PARQUET_CHUNKS:,} under {format_bytes(SMALL_CHUNK_BYTES)}. "
                "Raise dataset.parquet.row_group_size."
            )

    def _chunks(self) -> int:
        return -(-self.recipe.num_samples_per_file // self.samples_per_chunk) * len(self._columns)

    def _bytes_of(self, columns: Collection[Column]) -> float:
        rows = self.recipe.num_samples_per_file
        return rows * sum(map(_stored_bytes, columns))

    def file_bytes(self, record_bytes: float) -> float:
        overhead = _CHUNK_OVERHEAD_BYTES * self._chunks()
        return self._bytes_of(self._columns) * record_bytes / self.recipe.size_in(0) + overhead

    def read_share(self, keys: DatasetKeys) -> float:
        wanted = wanted_names(keys)
        read = self._bytes_of([column for column in self._columns if selected(column.name, wanted)])
        return read / self.file_bytes(self.recipe.size_in(0))

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        pa = arrow()
        recipe = self.recipe
        columns = columns_in(self.recipe, file)
        kinds = (_array(column, np.zeros((1, column.row_bytes), np.uint8)).type for column in columns)
        schema = pa.schema(pa.field(column.name, kind, False) for column, kind in zip(columns, kinds, strict=True))
        level = max(1, recipe.compression_level) if recipe.compression in ("gzip", "zstd") else None
        out = pa.BufferedOutputStream(pa.PythonFile(_UnclosedSink(sink), "w"), _BUFFER_BYTES)
        options = {"compression": recipe.compression, "compression_level": level, "data_page_version": "1.0"}
        with (
            out,
            pa.parquet.ParquetWriter(out, schema, use_dictionary=False, write_statistics=False, **options) as writer,
        ):
            for start in range(0, len(rows), self.samples_per_chunk):
                parts = generated_rows(recipe, file, rows[start : start + self.samples_per_chunk])
                writer.write_table(
                    pa.Table.from_arrays(list(map(_array, columns, parts)), schema=schema), self.samples_per_chunk
                )
        return 0


class _UnclosedSink:
    """A file object over a sink. pyarrow closes what it writes to, and the sink must stay open."""

    closed = False

    def __init__(self, sink: Sink) -> None:
        self.write = sink.write

    def close(self) -> None:
        self.closed = True

    def flush(self) -> None:
        pass
