"""The result's `timeline`, from those of the ranks."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dlio.meters.timeline import MOST_INTERVALS, SHORTEST_SECONDS, RankTimeline
from dlio.results.models.timeline import Span, Timeline


def _rounded(values: NDArray[np.float64]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def timeline_section(timelines: Sequence[RankTimeline], *, counted: bool) -> Timeline | None:
    """Merge the ranks' timelines. The reads and the queue of someone else's loader are not `counted`."""
    if not (seconds := max(timeline.points[-1].seconds for timeline in timelines)):
        return None
    count = min(MOST_INTERVALS, math.ceil(seconds / (2 * SHORTEST_SECONDS)))
    edges = np.linspace(0, seconds, count + 1)
    interval = seconds / count
    totals = []
    for timeline in timelines:
        at, bytes_read, queued, stepped, samples, read = np.array(timeline.points).T
        totals.append([np.interp(edges, *pair) for pair in ((stepped, samples), (read, bytes_read), (at, queued))])
    samples, bytes_read, queued = np.diff(totals).transpose(1, 0, 2) / interval

    return Timeline(
        unix_seconds=timelines[0].unix_seconds,
        interval_seconds=interval,
        seconds=_rounded(edges[1:]),
        samples_per_second=_rounded(samples.sum(0)),
        bytes_per_second=_rounded(bytes_read.sum(0)) if counted else None,
        queued_batches=_rounded(queued.mean(0)) if counted else None,
        least_queued_batches=_rounded(queued.min(0)) if counted else None,
        spans=[Span(name=name, start_seconds=start, end_seconds=end) for name, start, end in timelines[0].spans],
    )
