"""Sets of stretches of time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dlio.traces.model import Events

Times = NDArray[np.int64]


class Intervals(NamedTuple):
    """Stretches that are in order and do not overlap, in nanoseconds."""

    starts: Times
    ends: Times

    @classmethod
    def union(cls, starts: ArrayLike, ends: ArrayLike) -> "Intervals":
        order = np.argsort(starts, kind="stable")
        ordered = np.asarray(starts, np.int64)[order]
        reach = np.maximum.accumulate(np.asarray(ends, np.int64)[order])
        if not len(order):
            return cls(ordered, reach)
        is_first = np.append(True, ordered[1:] > reach[:-1])
        return cls(ordered[is_first], reach[np.append(is_first[1:], True)])

    @property
    def total_ns(self) -> int:
        return int((self.ends - self.starts).sum())

    def _covered_before(self, times: Times) -> Times:
        whole = np.searchsorted(self.ends, times, "right")
        sums = np.append(0, np.cumsum(self.ends - self.starts))
        covered: Times = sums[whole] + np.maximum(0, times - np.append(self.starts, np.iinfo(np.int64).max)[whole])
        return covered

    def overlap_ns(self, starts: Times, ends: Times) -> Times:
        """Return how much of each of some other stretches lies in these."""
        return self._covered_before(ends) - self._covered_before(starts)


def active_ns(events: Events) -> int:
    """Return the time in which any of some events was under way. They are in the order of their starts."""
    total = 0
    reach = np.iinfo(np.int64).min
    for block in events.blocks():
        ends = np.maximum(block.start_ns + block.duration_ns, reach)
        total += Intervals.union(np.maximum(block.start_ns, reach), ends).total_ns
        reach = int(ends.max())
    return total
