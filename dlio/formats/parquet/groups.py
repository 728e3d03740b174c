"""Where the selected columns of a file's row groups lie, and how a group's bytes become rows."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints
from dlio._native.covering import chunk_table, covering, places_of
from dlio._native.parquet import Pages
from dlio._native.rows import Rows
from dlio.errors import CorruptDataError
from dlio.formats.base import GroupTask
from dlio.formats.limits import check_expansion
from dlio.formats.parquet.compression import expand
from dlio.formats.parquet.footer import chunk_entry, small_file
from dlio.formats.tables.groups import Groups, TableFile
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
    kernel_leaves: Ints | None  # the table of leaves for `Pages`, or None if pyarrow decodes this file

    def requests(self, file: int, groups: range) -> Ints:
        return covering(file, groups.start, *self._ranges(groups))

    def _ranges(self, groups: range) -> tuple[NDArray[Any], NDArray[Any]]:
        chosen = slice(groups.start, groups.stop)
        return self.offsets[chosen], self.sizes[chosen]

    def rows(self, task: GroupTask, file: TableFile) -> list[Rows]:
        if self.kernel_leaves is None:
            return super().rows(task, file)
        groups = task.groups
        try:
            figures = (self.offsets, self.sizes, self.codecs, self.value_counts)
            chunks = chunk_table(task.requests, groups.start, groups.stop, *figures)
            pages = Pages(task.raw, self.kernel_leaves, chunks, self.first_rows[groups.start : groups.stop + 1])
            if not pages.understood:  # The footer does not list all that the pages use.
                return super().rows(task, file)
            check_expansion(file.path, pages.claimed_bytes, file.size)
            size = file.decoded_bytes(groups)
            rows = pages.rows(size, self.alignment, task.take, expand, verify=file.verify, take_later=task.take_later)
        except CorruptDataError as error:
            group = groups[error.piece]
            raise self.damage_in(range(group, group + 1), error.offset, f": {error.reason}") from None
        return [self.checked(rows, groups, task.requests)]

    def values(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> list[Values]:
        pa = arrow()
        count = self.rows_in(group)
        (places,) = places_of(requests, *self._ranges(range(group, group + 1)))
        figures = (self.codecs[group], self.value_counts[group], places, self.sizes[group])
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
