"""How long someone else's loader needed, as far as the arrivals of its batches tell.

Such a loader may fill a shuffle buffer before its first batch, and then hand out its last batches without a wait. AU
counts those last steps and not the filling. A slow start must not be taken for that, where later steps can tell.
"""

from itertools import pairwise
from typing import NamedTuple

_MOST_ARRIVALS = 1024
_FEWEST_ARRIVALS = 40
_WAITING = 0.1  # of the compute time. Steps that wait for longer find the loader's queue empty.


class _Arrival(NamedTuple):
    arrived_seconds: float  # from the start until the latest batch arrived
    au_seconds: float  # of the steps so far that AU counts
    au_compute_seconds: float


class BatchArrivals:
    """Keeps an even sample of an epoch's progress, in bounded memory."""

    def __init__(self) -> None:
        self._arrivals: list[_Arrival] = []
        self._gap_seconds = 0.0
        self._seconds_a_step: float | None = None
        self._steps_at_pause = 0

    def note(self, arrived_seconds: float, au_seconds: float, au_compute_seconds: float) -> None:
        arrivals = self._arrivals
        if arrivals and arrived_seconds - arrivals[-1].arrived_seconds < self._gap_seconds:
            return
        arrivals.append(_Arrival(arrived_seconds, au_seconds, au_compute_seconds))
        if len(arrivals) > _MOST_ARRIVALS:
            del arrivals[1::2]
            self._gap_seconds = 2 * (arrived_seconds - arrivals[0].arrived_seconds) / _MOST_ARRIVALS

    def loading_seconds(self, compute_seconds: float, first_stall_seconds: float) -> float:
        """Return the time that the loader needed for the whole epoch, whose steps computed for so long.

        It is not known when the loader finished reading, so each arrival is tried as that moment. Each gives two upper
        bounds: the time of the arrival, and the length of an epoch at the pace of the steps until then. The lower of
        the two is that arrival's estimate, and the largest estimate is returned.
        """
        needed = first_stall_seconds
        for arrival in self._arrivals:
            if arrival.au_compute_seconds:
                at_that_pace = compute_seconds * arrival.au_seconds / arrival.au_compute_seconds
                needed = max(needed, min(arrival.arrived_seconds, at_that_pace))
        return max(needed, compute_seconds * self._late_slowdown())

    def _late_slowdown(self) -> float:
        """Return the time over the compute time in the better of the last two quarters, or 0 for a short epoch.

        A queue that was filled before the epoch hides the loader's pace at first. One hiccup spoils only one quarter.
        """
        if len(self._arrivals) < _FEWEST_ARRIVALS:
            return 0
        total = self._arrivals[-1].au_compute_seconds
        edges = [
            next(arrival for arrival in self._arrivals if arrival.au_compute_seconds >= share * total)
            for share in (0.5, 0.75, 1)
        ]
        slowdowns = []
        for start, end in pairwise(edges):
            computed = end.au_compute_seconds - start.au_compute_seconds
            slowdowns.append((end.au_seconds - start.au_seconds) / computed if computed else 0)
        return min(slowdowns)

    def refill_seconds(self, pause_seconds: float, steps: int, queue_steps: int) -> float:
        """Return how much of a pause after so many `steps` the loader spent on refilling its queue.

        The steps before the epoch's first pause show its pace, since no pause has helped them.
        """
        if self._seconds_a_step is None:
            last = self._arrivals[-1]
            waited = last.au_seconds > (1 + _WAITING) * last.au_compute_seconds
            self._seconds_a_step = last.au_seconds / max(steps - 1, 1) if waited else 0
        taken = steps - self._steps_at_pause
        self._steps_at_pause = steps
        return min(pause_seconds, min(taken, queue_steps) * self._seconds_a_step)
