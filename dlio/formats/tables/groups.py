"""The rows of one file, in groups that are each read and decoded whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import OFFSET, PIECE, Bytes, Ints
from dlio._native.rows import Rows, interleaved
from dlio.errors import CorruptDataError
from dlio.formats.base import GroupTask
from dlio.formats.tables.leaves import Leaf, arrow
from dlio.formats.tables.values import Values


def pyarrow_reason(error: Exception) -> str:
    return f"pyarrow says: {(str(error).strip() or type(error).__name__).splitlines()[0].rstrip('.')}"


def narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """Return the values in the smallest type that holds them. A dataset may have tens of millions of chunks."""
    return values.astype(np.min_scalar_type(values.max(initial=0)))


class TableFile(NamedTuple):
    """What decoding needs to know of a file, beyond its `Groups`."""

    path: str
    size: int
    bounds: Ints  # of its groups, in its decoded rows
    verify: bool

    def decoded_bytes(self, groups: range) -> int:
        return int(self.bounds.item(groups.stop) - self.bounds.item(groups.start))


class GroupDamage(NamedTuple):
    """Why a group did not decode when its file was indexed."""

    group: int
    offset: int
    reason: str


@dataclass(frozen=True)
class Groups(ABC):
    """Where the selected leaves of a file lie, and how a group's bytes become rows."""

    leaves: tuple[Leaf, ...]
    first_rows: Ints  # the first row of each group, followed by the count of all rows
    read_bytes: int  # by the requests of all groups
    request_count: int
    passed_over_bytes: int  # that the other leaves take in the file
    codec: str
    damage: tuple[GroupDamage, ...]

    @property
    def most_rows(self) -> int:
        return int(np.diff(self.first_rows).max())

    @property
    def stored_groups(self) -> int:
        """The row groups or record batches that the file itself has."""
        return len(self.first_rows) - 1

    def rows_in(self, group: int) -> int:
        return int(self.first_rows[group + 1] - self.first_rows[group])

    @property
    def alignment(self) -> int:
        """What the address of a row must be a multiple of, if it has one leaf."""
        return self.leaves[0].dtype.itemsize

    @abstractmethod
    def requests(self, file: int, groups: range) -> Ints:
        """Return the ranges that some groups need, as `_native.covering` does."""

    @abstractmethod
    def values(self, path: str, group: int, requests: Ints, raw: Bytes, *, verify: bool) -> list[Values]:
        """Decode what the group's `requests` have read, wherever they put it in `raw`. Call it within `decoding`."""

    def rows(self, task: GroupTask, file: TableFile) -> list[Rows]:
        """Decode groups into rows, which may come in several parts. Damage raises `CorruptDataError`."""
        parts = []
        for group in task.groups:
            requests = task.requests[task.requests[:, PIECE] == group]
            alone = range(group, group + 1)
            with self.decoding(group, requests):
                found = self.values(file.path, group, requests, task.raw, verify=file.verify)
                columns = [(values.data, values.extent) for values in found]
                rows = interleaved(self.rows_in(group), columns, file.decoded_bytes(alone), self.alignment, task.take)
            parts.append(self.checked(rows, alone, requests))
        return parts

    def checked(self, rows: Rows | None, groups: range, requests: Ints) -> Rows:
        """Return the rows that a kernel gave. It gives none if they are not of the size that it was told."""
        if rows is None:
            raise self.damage_in(groups, int(requests[:, OFFSET].min()), " to the sizes that were indexed")
        return rows

    def damage_in(self, groups: range, offset: int, ending: str) -> CorruptDataError:
        first = self.first_rows[groups.start]
        return CorruptDataError(offset, f"its rows {first} to {self.first_rows[groups.stop] - 1} do not decode{ending}")

    @contextmanager
    def decoding(self, group: int, requests: Ints) -> Iterator[None]:
        """Raise a failure of pyarrow's as `CorruptDataError`."""
        try:
            yield
        except (arrow().ArrowException, OSError, ValueError, OverflowError) as error:
            offset = int(requests[:, OFFSET].min())
            raise self.damage_in(range(group, group + 1), offset, f". {pyarrow_reason(error)}") from None
