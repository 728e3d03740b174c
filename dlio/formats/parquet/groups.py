"""Where the selected columns of a file's row groups lie, and how a group's bytes become rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import AT, LENGTH, Bytes, Ints
from dlio._native.parquet import Rows, plain_rows
from dlio.formats.parquet.footer import chunk_entry, small_file
from dlio.formats.tables.groups import Groups, covering
from dlio.formats.tables.leaves import arrow
from dlio.formats.tables.values import Values, values_of


@dataclass(frozen=True)
class RowGroups(Groups):
    """The row groups of one file. The arrays have a row for each group, and a column for each selected leaf."""

    schema: bytes
    types: tuple[int, ...]
    offsets: NDArray[Any]
    sizes: NDArray[Any]
    value_counts: NDArray[Any]
    codecs: NDArray[Any]
    plain: Ints | None  # each leaf's arguments for `plain_rows`, or None if some leaf cannot take that fast path

    def requests(self, file: int, group: int) -> Ints:
        return covering(file, self.offsets[group].astype(np.int64), self.sizes[group].astype(np.int64))[0]

    def _chunks(self, group: int, requests: Ints) -> tuple[Ints, Ints]:
        """Return the place of each chunk in the buffer, and its size."""
        sizes = self.sizes[group].astype(np.int64)
        places = np.cumsum(sizes) - sizes
        starts = np.cumsum(requests[:, LENGTH]) - requests[:, LENGTH]
        places += (requests[:, AT] - starts)[np.searchsorted(starts, places, "right") - 1]
        return places, sizes

    def rows(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> Rows:
        # Try the kernel first: pyarrow spends most of its time on levels and copies that plain values do not need.
        if self.plain is not None:
            chunks = np.column_stack((*self._chunks(group, requests), self.plain))
            if rows := plain_rows(raw, chunks, self.rows_in(group)):
                return rows
        return super().rows(path, group, requests, raw, verify=verify)

    def values(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> list[Values]:
        pa = arrow()
        count = self.rows_in(group)
        figures = (self.codecs[group], self.value_counts[group], *self._chunks(group, requests))
        chunks = list(map(chunk_entry, self.types, *(figure.tolist() for figure in figures)))
        file = pa.parquet.ParquetFile(
            pa.BufferReader(pa.py_buffer(raw)),
            metadata=pa.parquet.read_metadata(pa.BufferReader(small_file(self.schema, count, chunks))),
            pre_buffer=False,
            page_checksum_verification=verify,
        )
        found = file.read_row_group(0, use_threads=False)
        if found.num_rows != count:
            raise ValueError(f"it has {found.num_rows} rows, and not {count}")
        arrays = [
            column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks) for column in found.columns
        ]
        return values_of(arrays, self.leaves)
