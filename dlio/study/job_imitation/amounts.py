"""How much a job read of some files, and in requests of which sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.study.job_imitation.scanning import Mask, calls, ranks_of_threads, weighted_median
from dlio.traces.model import UNKNOWN, JobTrace, Lack, Op

_SMALL = 8  # A request of less than the usual size over this may be of metadata.
_MOST_SIZES = 1 << 18  # Beyond so many, those that occur once are rounded.


class Sizes(NamedTuple):
    """The sizes of requests, ascending, and how often each occurred."""

    sizes: Ints
    counts: Ints

    @classmethod
    def of(cls, sizes: NDArray[Any], counts: NDArray[Any]) -> "Sizes":
        distinct, places = np.unique(sizes[counts > 0], return_inverse=True)
        return cls(distinct.astype(np.int64), np.bincount(places, counts[counts > 0]).astype(np.int64))

    def adding(self, lengths: NDArray[Any]) -> "Sizes":
        sizes = self.sizes
        if len(sizes) > _MOST_SIZES:
            unit = 2 ** (np.log2(sizes.clip(1)).astype(np.int64) - 10).clip(0)
            sizes = np.where(self.counts > 1, sizes, sizes // unit * unit)
        return self.of(np.append(sizes, lengths), np.append(self.counts, np.ones(len(lengths), np.int64)))

    @property
    def median(self) -> int:
        """The median of the requests that moved bytes."""
        return weighted_median(self.sizes, self.counts * (self.sizes > 0))

    @property
    def bulk(self) -> int:
        """The size of the request that brought the median byte."""
        return weighted_median(self.sizes, self.counts * self.sizes.astype(np.float64))


NO_SIZES = Sizes(np.zeros(0, np.int64), np.zeros(0, np.int64))


@dataclass
class Amounts:
    files: int
    bytes_read: int
    opens: int | None
    requests: Sizes
    bytes_by_rank: dict[int, int]  # of the ranks that read
    has_every_request: bool  # False where only totals tell of some

    @property
    def busiest_rank(self) -> int:
        return max(self.bytes_by_rank, key=self.bytes_by_rank.__getitem__)

    @property
    def incidental_sizes(self) -> Ints:
        """The sizes of the small requests that keep recurring, as those of headers and labels do, and 0."""
        sizes, counts = self.requests
        recurs = counts >= max(self.opens or self.files, 2) / 2
        return np.extract((sizes == 0) | (recurs & (sizes * _SMALL < self.requests.bulk)), sizes)


def _of_events(trace: JobTrace, files: Mask) -> Amounts:
    by_thread = np.zeros(len(trace.threads), np.int64)
    is_active = np.zeros(len(trace.threads), np.bool_)
    requests = NO_SIZES
    opens = 0
    for events in calls(trace, files, Op.OPEN, Op.READ, Op.MMAP):
        reads = events[events.op == Op.READ]
        opens += int(np.count_nonzero(events.op == Op.OPEN))
        np.add.at(by_thread, reads.thread, reads.result.astype(np.int64))
        is_active[events.thread[events.op != Op.OPEN]] = True
        requests = requests.adding(reads.result)
    return Amounts(
        files=int(files.sum()),
        bytes_read=int(by_thread.sum()),
        opens=None if Lack.OPENS in trace.lacks else opens,
        requests=requests,
        bytes_by_rank=_by_rank(trace, by_thread, is_active),
        has_every_request=True,
    )


def _by_rank(trace: JobTrace, by_thread: Ints, is_active: Mask) -> dict[int, int]:
    by_rank: dict[int, int] = {}
    for rank, size in zip(ranks_of_threads(trace)[is_active].tolist(), by_thread[is_active].tolist(), strict=True):
        by_rank[rank] = by_rank.get(rank, 0) + size
    return by_rank


def _sizes_in_totals(rows: NDArray[Any]) -> Sizes:
    """Darshan keeps a file's four commonest sizes. Each of its other requests is taken to have their mean size."""
    sizes = rows["common_sizes"]
    counts = rows["common_counts"] * (rows["writes"] == 0)[:, None]
    others = (rows["reads"] - counts.sum(axis=1)).clip(0)
    other_bytes = (rows["bytes_read"] - (sizes * counts).sum(axis=1)).clip(0)
    others = np.maximum(others, other_bytes > 0)
    return Sizes.of(np.append(sizes, -(-other_bytes // others.clip(1))), np.append(counts, others))


def amounts_of(trace: JobTrace, files: Mask) -> Amounts:
    amounts = _of_events(trace, files)
    if trace.totals is None:
        return amounts
    rows = trace.totals[files[trace.totals["file"]]]
    is_shared = rows["thread"] == UNKNOWN
    by_thread = np.zeros(len(trace.threads), np.int64)
    np.add.at(by_thread, rows["thread"][~is_shared], rows["bytes_read"][~is_shared])
    by_thread += -(-int(rows["bytes_read"][is_shared].sum()) // len(by_thread))
    total = int(rows["bytes_read"].sum())
    has_every_request = amounts.bytes_read >= 0.99 * total
    return Amounts(
        files=amounts.files,
        bytes_read=total,
        opens=int(rows["opens"].sum()) or None,
        requests=amounts.requests if has_every_request else _sizes_in_totals(rows),
        bytes_by_rank=amounts.bytes_by_rank if has_every_request else _by_rank(trace, by_thread, by_thread > 0),
        has_every_request=has_every_request,
    )
