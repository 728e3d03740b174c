"""Chooses the columns of a generated Parquet or Arrow table, so that it is read as another table is.

Encodings make a column far smaller or larger than its values. So the imitation has a column of the same size for each
one that is read, of which only a share is random, and a compressor shrinks the rest to almost nothing.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dlio.formats.arrow.groups import BatchGroups
from dlio.formats.base import FileLayout, GroupedIndex, Index
from dlio.formats.tables.groups import Groups
from dlio.formats.tables.leaves import Leaf
from dlio.study.dataset_imitation.counts import Requests
from dlio.study.dataset_imitation.fitting import TOLERANCE, epoch_bytes
from dlio.workload import Parameters

_CLOSE_ENOUGH = 0.01
_STEPS = 6
_TRIAL_BYTES = 4 << 20
_TRIAL_GROUPS = 16
_OFFSET_BYTES = 4
_MOST_EMPTY = 0.999
_WRITTEN_CODECS = ("snappy", "gzip", "lz4", "zstd")


class _Column(NamedTuple):
    dtype: str
    size: int
    pieces: int = 0
    empty: float = 0

    @property
    def row_bytes(self) -> int:
        return self.size * (1 if self.dtype in ("binary", "string") else np.dtype(self.dtype).itemsize)

    def entry(self) -> Parameters:
        return {name: value for name, value in self._asdict().items() if value}


class _Table(NamedTuple):
    """A candidate."""

    columns: list[_Column]
    compression: str = "none"
    random: float = 1


def _columns(leaves: tuple[Leaf, ...], row_bytes: float, varying_dtype: str) -> list[_Column]:
    """Return a column for each leaf. Those of varying length share what the others leave of a mean row."""
    fixed = [leaf for leaf in leaves if leaf.row_bytes]
    columns = [
        _Column(leaf.dtype.name if leaf.content == "numbers" else "binary", math.prod(leaf.shape or ()))
        for leaf in fixed
    ]
    count = sum(leaf.row_bytes is None for leaf in leaves)
    left = row_bytes - sum(column.row_bytes for column in columns)
    ends = map(round, accumulate((left / count for _ in range(count)), initial=0.0))
    return columns + [_Column(varying_dtype, max(1, end - start)) for start, end in pairwise(ends)]


def _widened(table: _Table, extra_bytes: int) -> _Table:
    """Add to the widest column, which becomes one of bytes."""
    columns = list(table.columns)
    place = max(range(len(columns)), key=lambda number: columns[number].row_bytes)
    dtype = "string" if columns[place].dtype == "string" else "binary"
    columns[place] = columns[place]._replace(dtype=dtype, size=columns[place].row_bytes + extra_bytes)
    return table._replace(columns=columns)


def _groups_of(index: Index) -> Groups:
    groups: Groups = next(layout.detail for layout in index.layouts if layout.count)
    return groups


def _request_count(index: Index) -> float:
    return index.total(lambda layout: layout.detail.request_count if layout.count else 0)


def _runs_and_groups(indexes: list[Index]) -> tuple[int, float]:
    """Return the requests that an imitation makes for a group, and the groups that it needs in all its files.

    A group takes a request for each key, or for each run of neighbouring columns. More groups make up for any others.
    """
    grouped = [index for index in indexes if isinstance(index, GroupedIndex)] or indexes
    requests = sum(map(_request_count, grouped))
    runs = len(grouped)
    if len(indexes) == 1:
        groups = indexes[0].total(lambda layout: layout.detail.stored_groups if layout.count else 0)
        runs = min(max(1, round(requests / groups)), sum(not leaf.is_null for leaf in _groups_of(indexes[0]).leaves))
    return runs, requests / max(1, runs)


def group_requests(indexes: list[Index]) -> Requests | None:
    """Return the requests of the keys, unless each row has its own."""
    if not any(isinstance(index, GroupedIndex) for index in indexes):
        return None
    _, groups = _runs_and_groups(indexes)
    return Requests(groups, lambda files, rows: files * np.rint(groups / files).clip(1, rows))


class _Fitter:
    """Tries candidates against the bytes that are to be read for a row."""

    def __init__(self, indexes: list[Index], counts: Parameters, row_bytes: float, more_groups: float) -> None:
        self._counts = counts
        self._has_keys = len(indexes) > 1
        self._target = row_bytes
        self._runs, groups = _runs_and_groups(indexes)
        groups_a_file = max(1, round(groups * more_groups / counts["num_files_train"]))
        self._group_rows = math.ceil(counts["num_samples_per_file"] / groups_a_file)

    def keys(self, table: _Table) -> Parameters:
        entries = []
        for number, column in enumerate(table.columns):
            if 0 < number < self._runs and not self._has_keys:
                entries.append({"name": f"gap{number}", "dtype": "binary", "size": 64, "read": False})
            random = {"random": table.random} if table.random < 1 else {}
            entries.append({"name": f"column{number}", **column.entry(), **random})
        compression = {} if table.compression == "none" else {"compression": table.compression}
        key = {"key": [f"column{number}" for number in range(len(table.columns))]} if self._has_keys else {}
        return self._counts | compression | key | {"parquet": {"row_group_size": self._group_rows, "columns": entries}}

    def excess(self, table: _Table) -> float:
        """Return the bytes that are read of a candidate, over those of the original."""
        fitting = max(1, _TRIAL_BYTES // sum(column.row_bytes for column in table.columns))
        groups = min(fitting // self._group_rows, _TRIAL_GROUPS)
        rows: int = min(self._counts["num_samples_per_file"], groups * self._group_rows or fitting)
        small = {"num_files_train": 1, "num_samples_per_file": rows}
        return epoch_bytes(self.keys(table) | small) / rows / self._target

    def grown(self, table: _Table, slack: float) -> tuple[_Table, float]:
        """Widen a candidate that is too small by more than `slack` bytes a row. Return it, and its excess."""
        excess = self.excess(table)
        for _ in range(_STEPS):
            lacking = (1 - excess) * self._target
            if lacking <= max(slack, _CLOSE_ENOUGH * self._target):
                break
            table = _widened(table, math.ceil(lacking - slack))
            excess = self.excess(table)
        return table, excess

    def thinned(self, table: _Table) -> tuple[_Table, float]:
        """Find the share of a compressed candidate that must be random, by the method of false position."""
        high = self.grown(table, 0)
        if high[1] <= 1 + _CLOSE_ENOUGH:
            return high
        table = high[0]._replace(random=0)
        low = table, self.excess(table)
        for _ in range(_STEPS):
            if min(1 - low[1], high[1] - 1) <= _CLOSE_ENOUGH:
                break
            share = low[0].random + (high[0].random - low[0].random) * (1 - low[1]) / (high[1] - low[1])
            table = table._replace(random=float(f"{share:.4g}"))
            if (excess := self.excess(table)) < 1:
                low = table, excess
            else:
                high = table, excess
        return min(low, high, key=lambda tried: abs(tried[1] - 1))


def _row_bytes(index: Index) -> float:
    return index.total(lambda layout: layout.stored_bytes) / index.samples


def _has_ranges(index: Index) -> bool:
    """Return whether each row of a key may be read on its own, as it is in plain Arrow."""
    return all(isinstance(one.detail, BatchGroups) and one.detail.ranges for one in index.layouts if one.count)


def _empty_share(index: Index, varying: int) -> float:
    """Return the share of the rows that take no request, in one of the leaves of varying length."""

    def empty_rows(layout: FileLayout) -> float:
        bounds = layout.detail.ranges.bounds if layout.count else None
        lengths = layout.lengths() if bounds is None else np.diff(bounds[varying % len(bounds)])
        return layout.count * float(np.mean(lengths == 0))

    return min(round(index.total(empty_rows) / index.samples, 3), _MOST_EMPTY)


def _key_columns(index: Index, varying_dtype: str, *, by_ranges: bool, joined: bool) -> list[_Column]:
    """Return the columns for the leaves of one key. Among several keys, they are `joined` into one."""
    if by_ranges and not _has_ranges(index):  # Of the types that can be generated, only this is read by groups.
        return [_Column("bool", max(1, round(8 * index.own_bytes())))]
    columns = _columns(_groups_of(index).leaves, _row_bytes(index), varying_dtype)
    if by_ranges:
        strings = [place for place, column in enumerate(columns) if column.dtype == "string"]
        for varying, place in enumerate(strings):
            columns[place] = columns[place]._replace(empty=_empty_share(index, varying))
    if joined and len(columns) != 1:
        return [_Column("binary", max(1, round(_row_bytes(index))))]
    return columns


def _with_offsets(table: _Table, lacking_bytes: float) -> _Table:
    """Add offsets to a string column. Unlike more values, they are read only where whole groups are."""
    columns = list(table.columns)
    for place in [place for place, column in enumerate(columns) if column.dtype == "string"][:1]:
        pieces = max(0, round(lacking_bytes / _OFFSET_BYTES / (1 - columns[place].empty)))
        columns[place] = columns[place]._replace(pieces=pieces)
    return table._replace(columns=columns)


def imitate_table(
    indexes: list[Index], counts: Parameters, row_bytes: float, more_groups: float
) -> tuple[Parameters, float]:
    """Add columns to the keys for the format and the counts. Also return what is read of a row, over `row_bytes`.

    `indexes` has one for each key. The count of groups is multiplied by `more_groups`.
    """
    first = _groups_of(indexes[0])
    fitter = _Fitter(indexes, counts, row_bytes, more_groups)
    by_ranges = any(map(_has_ranges, indexes))

    def columns_of(varying_dtype: str, *, by_ranges: bool = False) -> list[_Column]:
        joined = len(indexes) > 1
        return [one for key in indexes for one in _key_columns(key, varying_dtype, by_ranges=by_ranges, joined=joined)]

    # Uncompressed Arrow may be read row by row, so it imitates only what may be read so too.
    if by_ranges or (first.codec == "none" and counts["format"] == "parquet"):
        table = _Table(columns_of("string", by_ranges=by_ranges))
        if by_ranges and len(indexes) == 1 and isinstance(indexes[0], GroupedIndex):
            table = _with_offsets(table, (1 - fitter.excess(table)) * indexes[0].own_bytes())
        table, excess = fitter.grown(table, 0.5)
        is_near = abs(excess - 1) <= (TOLERANCE if by_ranges else 2 * _CLOSE_ENOUGH)
        if is_near or not all(isinstance(index, GroupedIndex) for index in indexes):
            return fitter.keys(table), excess
    columns = columns_of("binary")
    # The original's codec may not shrink zeros far enough.
    for codec in dict.fromkeys((first.codec if first.codec in _WRITTEN_CODECS else "zstd", "zstd")):
        table, excess = fitter.thinned(_Table(columns, codec))
        if abs(excess - 1) <= 2 * _CLOSE_ENOUGH:
            break
    return fitter.keys(table), excess
