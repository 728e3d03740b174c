"""The totals of a run's main work at even moments, in a size that does not grow with the run."""

from typing import NamedTuple

import numpy as np

from dlio._native.columns import Ints
from dlio.meters.tally import Totals
from dlio.meters.ticker import Tick

_MOST_MOMENTS = 128


class Moment(NamedTuple):
    """The totals at one time. Most buckets of their histograms are empty, so only the other cells are kept."""

    seconds: float
    cells: Ints
    values: Ints

    @classmethod
    def of(cls, tick: Tick) -> "Moment":
        values = tick.totals.main.values
        cells = np.flatnonzero(values)
        return cls(tick.seconds, cells, values[cells])

    @property
    def totals(self) -> Totals:
        totals = Totals()
        totals.values[self.cells] = self.values
        return totals


class History:
    """A ticker's listener. When it is full, it drops every other moment, and from then on keeps half as many."""

    def __init__(self) -> None:
        self.moments = [Moment.of(Tick.zero())]
        self._ticks = 0
        self._stride = 1

    def __call__(self, tick: Tick) -> None:
        self._ticks += 1
        if tick.is_last or not self._ticks % self._stride:
            self.moments.append(Moment.of(tick))
        if len(self.moments) > _MOST_MOMENTS and not tick.is_last:
            del self.moments[1::2]
            self._stride *= 2

    def until(self, seconds: float | None) -> list[Moment]:
        """Return the moments up to the first that is no earlier than that, or all for None."""
        earlier = sum(seconds is None or moment.seconds < seconds for moment in self.moments)
        return self.moments[: earlier + 1]
