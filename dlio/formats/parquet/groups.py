"""Where the selected columns of a file's row groups lie, and how a group's bytes become rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import AT, FILE, LENGTH, OFFSET, Bytes, Ints, table
from dlio._native.parquet import Rows, plain_rows
from dlio.errors import damaged
from dlio.formats.parquet.footer import chunk_entry, small_file
from dlio.formats.parquet.leaves import Leaf, arrow, columns_of


def pyarrow_reason(error: Exception) -> str:
    return f"pyarrow says: {(str(error).strip() or type(error).__name__).splitlines()[0].rstrip('.')}"


@dataclass(frozen=True)
class Groups:
    """The row groups of one file. The arrays have a row for each group, and a column for each selected leaf."""

    schema: bytes
    leaves: tuple[Leaf, ...]
    types: tuple[int, ...]
    first_rows: Ints  # the first row of each group, followed by the count of all rows
    offsets: NDArray[Any]
    sizes: NDArray[Any]
    values: NDArray[Any]
    codecs: NDArray[Any]
    plain: Ints | None  # each leaf's arguments for `plain_rows`, or None if some leaf cannot take that fast path
    most_rows: int  # in the largest group
    chunk_bytes: int  # the selected chunks of all groups together

    def requests(self, file: int, group: int) -> Ints:
        """Return the ranges of a group's chunks, to lie end to end in a buffer. Neighbours are one request."""
        offsets = self.offsets[group].astype(np.int64)
        sizes = self.sizes[group].astype(np.int64)
        firsts = np.flatnonzero(np.concatenate(([True], offsets[1:] != (offsets + sizes)[:-1])))
        requests = table(len(firsts))
        requests[:, FILE] = file
        requests[:, OFFSET] = offsets[firsts]
        lengths = np.add.reduceat(sizes, firsts)
        requests[:, LENGTH] = lengths
        requests[:, AT] = np.cumsum(lengths) - lengths
        return requests

    def rows(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> Rows:
        """Decode what the group's `requests` have read, wherever they put it in `raw`."""
        count = int(self.first_rows[group + 1] - self.first_rows[group])
        sizes = self.sizes[group].astype(np.int64)
        places = np.cumsum(sizes) - sizes
        starts = np.cumsum(requests[:, LENGTH]) - requests[:, LENGTH]
        places += (requests[:, AT] - starts)[np.searchsorted(starts, places, "right") - 1]
        # Try the kernel first: pyarrow spends most of its time on levels and copies that plain values do not need.
        if self.plain is not None and (rows := plain_rows(raw, np.column_stack((places, sizes, self.plain)), count)):
            return rows
        pa = arrow()
        figures = (self.codecs[group], self.values[group], places, sizes)
        chunks = list(map(chunk_entry, self.types, *(figure.tolist() for figure in figures)))
        try:
            metadata = pa.parquet.read_metadata(pa.BufferReader(small_file(self.schema, count, chunks)))
            file = pa.parquet.ParquetFile(
                pa.BufferReader(pa.py_buffer(raw)),
                metadata=metadata,
                pre_buffer=False,
                page_checksum_verification=verify,
            )
            found = file.read_row_group(0, use_threads=False)
            if found.num_rows != count:
                raise ValueError(f"it has {found.num_rows} rows, and not {count}")
            arrays = [
                column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
                for column in found.columns
            ]
            return Rows(count, columns_of(arrays, self.leaves))
        except (pa.ArrowException, OSError, ValueError) as error:
            reason = f"its row group {group} does not decode. {pyarrow_reason(error)}"
            raise damaged(path, int(self.offsets[group].min()), reason) from None
