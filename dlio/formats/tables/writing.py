"""Generates tables of plain values, with no dictionary or nulls."""

from abc import abstractmethod
from collections.abc import Collection
from concurrent.futures import Executor
from typing import Any, get_args

import numpy as np

from dlio._native.columns import Bytes
from dlio.errors import UsageError
from dlio.formats.limits import LARGEST_WRITTEN_WHOLE_BYTES
from dlio.formats.recipe import Column, Recipe
from dlio.formats.tables.generated import columns_in, generated_rows, group_rows
from dlio.formats.tables.leaves import arrow
from dlio.formats.tables.selection import selected, wanted_names
from dlio.formats.writer import Writer
from dlio.storage.sink import Sink
from dlio.units import format_bytes
from dlio.workload.keys.dataset import DatasetKeys
from dlio.workload.keys.parquet import ColumnType

_LARGEST_CHUNK_BYTES = 2**31 - 2**20
_BUFFER_BYTES = 1 << 20
_CHUNK_OVERHEAD_BYTES = 90  # its page's header, and its entry in the footer


def _strings(column: Column, rows: int, data: Any) -> Any:
    """Return the rows of a string column. Its bytes are dealt evenly to the rows that are not empty."""
    pa = arrow()
    pieces = column.pieces or 1
    filled = np.ceil(np.arange(rows + 1) * (1 - column.empty)).astype(np.int64)  # before each row
    count = int(filled[-1]) * pieces
    bounds = np.arange(count + 1) * (rows * column.size) // count
    if not column.pieces:
        return pa.Array.from_buffers(pa.string(), rows, [None, pa.py_buffer(bounds[filled].astype(np.int32)), data])
    strings = pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(bounds.astype(np.int32)), data])
    offsets = pa.py_buffer((filled * pieces).astype(np.int32))
    return pa.Array.from_buffers(pa.list_(pa.string()), rows, [None, offsets], children=[strings])


def _array(column: Column, part: Bytes) -> Any:
    pa = arrow()
    rows = len(part)
    if column.dtype in ("string", "binary"):
        data = pa.py_buffer(np.ascontiguousarray(part))
        if column.dtype == "binary":
            return pa.Array.from_buffers(pa.binary(column.size), rows, [None, data])
        return _strings(column, rows, data)
    values = np.ascontiguousarray(part.view(column.element))
    data = pa.py_buffer(np.packbits(values, bitorder="little") if column.dtype == "bool" else values)
    kind = pa.from_numpy_dtype(column.element)
    flat = pa.Array.from_buffers(kind, values.size, [None, data])  # pyarrow.array would import pandas
    if column.size == 1 and column.dtype != "list":
        return flat
    return pa.FixedSizeListArray.from_arrays(flat, type=pa.list_(pa.field("element", kind, False), column.size))


class TableWriter(Writer):
    """Writes files with pyarrow, one row group or record batch at a time."""

    title: str

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        arrow()  # report a missing pyarrow before any folder is made
        self.splits = False
        self.stream_compressed = True
        self._group_rows = group_rows(recipe)
        self.samples_per_chunk = self._group_rows
        self.columns = columns_in(recipe, 0)
        if self.columns[0].dtype not in get_args(ColumnType):
            raise UsageError(f"{self.title} has no {recipe.record_element_type}. Change dataset.record_element_type.")
        for column in self.columns:
            if (column.pieces or column.empty) and (recipe.format, column.dtype) != ("arrow", "string"):
                raise UsageError(f"{column.name} has `pieces` or `empty`, which only strings in Arrow can have.")
        if self._group_rows * max(map(self.stored_bytes, self.columns)) > _LARGEST_CHUNK_BYTES:
            raise UsageError(
                "a column would take 2 GiB in one row group. Lower its size, or dataset.parquet.row_group_size."
            )

    @abstractmethod
    def stored_bytes(self, column: Column) -> float:
        """Estimate the bytes that one row of a column takes in the file."""

    @abstractmethod
    def open(self, out: Any, schema: Any) -> Any:
        """Return pyarrow's writer for a file."""

    def check_limits(self) -> None:
        group_bytes = self._group_rows * self.recipe.record_length_bytes
        if group_bytes > LARGEST_WRITTEN_WHOLE_BYTES:
            raise UsageError(
                f"a row group would exceed {format_bytes(LARGEST_WRITTEN_WHOLE_BYTES)}. "
                "Lower dataset.parquet.row_group_size."
            )

    def chunk_count(self) -> int:
        """Return the groups of a file, times its columns."""
        return -(-self.recipe.num_samples_per_file // self._group_rows) * len(self.columns)

    def _bytes_of(self, columns: Collection[Column]) -> float:
        rows = self.recipe.num_samples_per_file
        return rows * sum(map(self.stored_bytes, columns))

    def file_bytes(self, record_bytes: float) -> float:
        overhead = _CHUNK_OVERHEAD_BYTES * self.chunk_count()
        return self._bytes_of(self.columns) * record_bytes / self.recipe.size_in(0) + overhead

    def read_share(self, keys: DatasetKeys) -> float:
        wanted = wanted_names(keys)
        read = self._bytes_of([column for column in self.columns if selected(column.name, wanted)])
        return read / self.file_bytes(self.recipe.size_in(0))

    def write(self, sink: Sink, file: int, rows: range, pool: Executor | None) -> int:
        pa = arrow()
        recipe = self.recipe
        columns = columns_in(self.recipe, file)
        kinds = (_array(column, np.zeros((1, column.row_bytes), np.uint8)).type for column in columns)
        schema = pa.schema(pa.field(column.name, kind, False) for column, kind in zip(columns, kinds, strict=True))
        out = pa.BufferedOutputStream(pa.PythonFile(_UnclosedSink(sink), "w"), _BUFFER_BYTES)
        with out, self.open(out, schema) as writer:
            for start in range(0, len(rows), self._group_rows):
                parts = generated_rows(recipe, file, rows[start : start + self._group_rows])
                writer.write_table(
                    pa.Table.from_arrays(list(map(_array, columns, parts)), schema=schema), self._group_rows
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
