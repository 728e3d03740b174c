"""The terminal's rates in a run that does not sum its ranks' totals."""

import math
import time

from dlio.meters.tally import RunTotals, Tally, Totals


class OwnRates:
    """This rank's rates. They cost nothing, not even an import, until a display asks for them after a second."""

    def __init__(self, tally: Tally, ranks: int) -> None:
        self._tally = tally
        self._prefix = "on rank 0, " if ranks > 1 else ""
        self._since = math.inf
        self._totals = RunTotals(Totals(), Totals())
        self._words = ""

    def start(self, began: float) -> None:
        self._since = began

    def describe(self) -> str:
        """Return the figures since they were last worked out, which is at most once a second."""
        now = time.perf_counter()
        if now >= self._since + 1:
            from dlio.meters.intervals import Interval
            from dlio.meters.ticker import Tick

            totals = self._tally.read()
            self._words = Interval.between(Tick(self._since, self._totals), Tick(now, totals)).describe()
            self._since = now
            self._totals = totals
        return self._words and self._prefix + self._words
