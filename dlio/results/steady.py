"""Finds when a timed run's rate became steady.

A part of the run is steady if the rates in its four quarters are all near its own. Of the starts that give such a part,
the first is taken that leaves the mean rate with about the least standard error. That is the marginal standard error
rule (MSER): a later start drops more of the warm-up, and also more of the evidence.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dlio.meters.history import Moment
from dlio.meters.tally import Counts, Totals
from dlio.results.models.steady import Steady
from dlio.results.spread import spread
from dlio.units import format_seconds

MOST_VARIATION = 0.1
_PARTS = 4
_LATEST_START = 0.75  # of the run's intervals
# A lull in the noise near the end has a small error too. So an earlier start is preferred while its error is within
# this factor of the least, or is as small as this share of the rate.
_NEAR_THE_LEAST = 1.5
_SMALL_ERROR = 0.005

Floats = NDArray[np.float64]


def _work(counts: Sequence[Counts]) -> Floats:
    """Return the running total of whatever the run's throughput is given in."""
    columns = ([getattr(one, name) for one in counts] for name in ("samples", "requests", "finished_bytes"))
    return np.array(next((column for column in columns if column[-1]), [0] * len(counts)), float)


def _variation(clock: Floats, work: Floats) -> float:
    edges = np.linspace(clock[0], clock[-1], _PARTS + 1)
    parts = np.diff(np.interp(edges, clock, work))
    return float(np.abs(parts / parts.mean() - 1).max()) if parts.any() else np.inf


def _standard_error(clock: Floats, work: Floats) -> float:
    """Return that of the mean rate, as a share of it."""
    seconds = np.diff(clock)
    excess = np.diff(work) - seconds * (work[-1] - work[0]) / seconds.sum()
    return float(np.linalg.norm(excess) / (work[-1] - work[0]))


def steady_start(clock: Floats, work: Floats) -> tuple[int, bool]:
    """Return the index at which the steady part of two running totals begins, and whether there is such a part."""
    intervals = len(clock) - 1
    latest = max(0, min(int(_LATEST_START * intervals), intervals - _PARTS))
    steady = [start for start in range(latest + 1) if _variation(clock[start:], work[start:]) <= MOST_VARIATION]
    if not steady:
        return latest, False
    starts = [start for start in steady if 2 * start <= intervals] or steady
    errors = {start: _standard_error(clock[start:], work[start:]) for start in starts}
    enough = max(_NEAR_THE_LEAST * min(errors.values()), _SMALL_ERROR)
    return next(start for start in starts if errors[start] <= enough), True


def _figures(gained: Totals, ranks: int, start_seconds: float, variation: float, *, reached: bool) -> Steady:
    counts = gained.counts
    seconds = counts.clock_ns / ranks / 1e9
    return Steady(
        reached=reached,
        start_seconds=start_seconds,
        seconds=seconds,
        variation_percent=100 * variation,
        samples_per_second=counts.samples / seconds or None,
        requests_per_second=counts.requests / seconds or None,
        bytes_per_second=(counts.finished_bytes or counts.bytes_read + counts.bytes_written) / seconds or None,
        opens_per_second=counts.opens / seconds or None,
        metadata_calls_per_second=counts.metadata_calls / seconds or None,
        compute_percent=100 * counts.compute_ns / counts.clock_ns or None,
        read_seconds=spread([gained.reads]),
        write_seconds=spread([gained.writes]),
        first_token_seconds=spread([gained.first_tokens]),
    )


def steady_section(moments: Sequence[Moment], ranks: int) -> Steady | None:
    """Return None if the run did too little to tell: its work must have advanced at four moments or more."""
    counts = [moment.totals.counts for moment in moments]
    clock = np.array([one.clock_ns for one in counts], float)
    work = _work(counts)
    # The clock stands still during a step or a checkpoint, and then leaps. Only the moments after a leap say anything.
    kept = [0, *(np.flatnonzero(np.diff(clock) > 0) + 1).tolist()]
    if np.count_nonzero(np.diff(work[kept])) < _PARTS:
        return None
    start, reached = steady_start(clock[kept], work[kept])
    part = kept[start:]
    first = moments[part[0]]
    variation = _variation(clock[part], work[part]) if work[-1] > work[part[0]] else 1.0
    return _figures(moments[-1].totals - first.totals, ranks, first.seconds, variation, reached=reached)


def steady_warnings(steady: Steady | None) -> list[str]:
    if not steady:
        return ["The run took too few steps to tell whether its rate was steady. Raise train.duration."]
    if steady.reached:
        return []
    return [
        f"The rate did not become steady: after {format_seconds(steady.start_seconds)} it still varied by "
        f"{steady.variation_percent:.0f}%. Raise train.duration, or look for other work on the storage and the hosts."
    ]
