"""The rows of one file, in groups that are each read and decoded whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import AT, FILE, LENGTH, OFFSET, Bytes, Ints, table
from dlio._native.parquet import Rows
from dlio.errors import damaged
from dlio.formats.tables.leaves import Leaf, arrow
from dlio.formats.tables.values import Values


def pyarrow_reason(error: Exception) -> str:
    return f"pyarrow says: {(str(error).strip() or type(error).__name__).splitlines()[0].rstrip('.')}"


def narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Return the values in the smallest type that holds them. A dataset may have tens of millions of chunks."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def covering(file: int, offsets: Ints, sizes: Ints, widest_gap: int = 0) -> tuple[Ints, Ints]:
    """Return requests for some ranges, to lie end to end in a buffer, and the request that holds each range."""
    ends = offsets + sizes
    gaps = offsets[1:] - ends[:-1]
    begins = np.concatenate(([True], (gaps < 0) | (gaps > widest_gap)))[: len(offsets)]
    firsts = np.flatnonzero(begins)
    requests = table(len(firsts))
    lengths = np.maximum.reduceat(ends, firsts) - offsets[firsts]
    requests[:, FILE] = file
    requests[:, OFFSET] = offsets[firsts]
    requests[:, LENGTH] = lengths
    requests[:, AT] = np.cumsum(lengths) - lengths
    return requests, np.cumsum(begins) - 1


@dataclass(frozen=True)
class Groups(ABC):
    """Where the selected leaves of a file lie, and how a group's bytes become rows."""

    leaves: tuple[Leaf, ...]
    first_rows: Ints  # the first row of each group, followed by the count of all rows
    read_bytes: int  # by the requests of all groups
    request_count: int
    passed_over_bytes: int  # that the other leaves take in the file
    codec: str

    @property
    def most_rows(self) -> int:
        return int(np.diff(self.first_rows).max())

    @property
    def stored_groups(self) -> int:
        """The row groups or record batches that the file itself has."""
        return len(self.first_rows) - 1

    def rows_in(self, group: int) -> int:
        return int(self.first_rows[group + 1] - self.first_rows[group])

    @abstractmethod
    def requests(self, file: int, group: int) -> Ints:
        """Return the ranges that a group needs, to lie end to end in a buffer."""

    @abstractmethod
    def values(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> list[Values]:
        """Decode what the group's `requests` have read, wherever they put it in `raw`. Call it within `decoding`."""

    def rows(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> Rows:
        """Decode a group as `values` does, for its rows to be copied out."""
        with self.decoding(path, group, requests):
            found = self.values(path, group, requests, raw, verify=verify)
            return Rows(self.rows_in(group), [(values.data, values.extent) for values in found])

    @contextmanager
    def decoding(self, path: str, group: int, requests: Ints) -> Iterator[None]:
        """Report a failure as damage in the group."""
        try:
            yield
        except (arrow().ArrowException, OSError, ValueError, OverflowError) as error:
            first, end = self.first_rows[group : group + 2].tolist()
            reason = f"its rows {first} to {end - 1} do not decode. {pyarrow_reason(error)}"
            raise damaged(path, int(requests[:, OFFSET].min()), reason) from None
