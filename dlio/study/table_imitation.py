"""Chooses the columns of a generated Parquet or Arrow table, so that it is read as another table is.

Encodings make a column far smaller or larger than its values. So the imitation has a column of the same size for each
one that is read, of which only a share is random, and a compressor shrinks the rest to almost nothing.
"""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from dlio.formats.arrow.groups import BatchGroups
from dlio.formats.base import GroupedIndex, Index
from dlio.formats.tables.groups import Groups
from dlio.formats.tables.leaves import Leaf
from dlio.study.fitting import epoch_bytes
from dlio.workload import Parameters

_CLOSE_ENOUGH = 0.01
_STEPS = 6
_TRIAL_BYTES = 4 << 20
_TRIAL_GROUPS = 16
_WRITTEN_CODECS = ("snappy", "gzip", "lz4", "zstd")


class _Column(NamedTuple):
    dtype: str
    size: int

    @property
    def row_bytes(self) -> int:
        return self.size * (1 if self.dtype in ("binary", "string") else np.dtype(self.dtype).itemsize)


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
    columns[place] = _Column(dtype, columns[place].row_bytes + extra_bytes)
    return table._replace(columns=columns)


class _Fitter:
    """Tries candidates against the bytes that are read for the original's mean row."""

    def __init__(self, index: Index, counts: Parameters, first: Groups) -> None:
        self._counts = counts
        self._target = index.own_bytes()
        requests = index.total(lambda layout: layout.detail.request_count if layout.count else 0)
        groups = index.total(lambda layout: layout.detail.stored_groups if layout.count else 0)
        # A group takes a request for each run of neighbouring columns. Its rows make up for any other requests.
        self._runs = min(max(1, round(requests / groups)), sum(not leaf.is_null for leaf in first.leaves))
        groups_a_file = max(1, round(requests / self._runs / counts["num_files_train"]))
        self._group_rows = math.ceil(counts["num_samples_per_file"] / groups_a_file)

    def keys(self, table: _Table) -> Parameters:
        entries = []
        for number, column in enumerate(table.columns):
            if 0 < number < self._runs:
                entries.append({"name": f"gap{number}", "dtype": "binary", "size": 64, "read": False})
            random = {"random": table.random} if table.random < 1 else {}
            entries.append({"name": f"column{number}", **column._asdict(), **random})
        compression = {} if table.compression == "none" else {"compression": table.compression}
        return self._counts | compression | {"parquet": {"row_group_size": self._group_rows, "columns": entries}}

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


def imitate_table(index: Index, counts: Parameters) -> tuple[Parameters, float]:
    """Add columns to the keys for the format and the counts. Also return their bytes read, over the original's."""
    first: Groups = next(layout.detail for layout in index.layouts if layout.count)
    fitter = _Fitter(index, counts, first)
    row_bytes = index.total(lambda layout: layout.stored_bytes) / index.samples
    # Uncompressed Arrow may be read row by row, so it imitates only what may be read so too.
    may_be_plain = counts["format"] == "parquet" or (isinstance(first, BatchGroups) and first.ranges)
    if first.codec == "none" and may_be_plain:
        table, excess = fitter.grown(_Table(_columns(first.leaves, row_bytes, "string")), 0.5)
        if abs(excess - 1) <= 2 * _CLOSE_ENOUGH or not isinstance(index, GroupedIndex):
            return fitter.keys(table), excess
    columns = _columns(first.leaves, row_bytes, "binary")
    # The original's codec may not shrink zeros far enough.
    for codec in dict.fromkeys((first.codec if first.codec in _WRITTEN_CODECS else "zstd", "zstd")):
        table, excess = fitter.thinned(_Table(columns, codec))
        if abs(excess - 1) <= 2 * _CLOSE_ENOUGH:
            break
    return fitter.keys(table), excess
