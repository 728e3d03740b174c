"""Goes through a trace's events in slices, so that ten million of them need little more memory than they take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.traces.model import Events, JobTrace, Op

Mask = NDArray[np.bool_]

SAMPLED_EVENTS = 500_000  # The order of a job's reads is judged from so many.
_EVENTS_AT_ONCE = 1 << 18


def calls(trace: JobTrace, files: Mask | None, *ops: Op) -> Iterator[Events]:
    """Yield the events of these kinds that did not fail, in order: those on some files, or else all."""
    wanted = None if files is None else np.append(files, False)  # UNKNOWN finds the last.
    for start in range(0, len(trace.events), _EVENTS_AT_ONCE):
        events = trace.events[start : start + _EVENTS_AT_ONCE]
        is_wanted = events.are(*ops) & (events.result >= 0)
        yield events[is_wanted if wanted is None else is_wanted & wanted[events.file]]


def ranks_of_threads(trace: JobTrace) -> Ints:
    return np.array([thread.rank for thread in trace.threads], np.int64)


def first_calls(trace: JobTrace, files: Mask, rank: int) -> Events:
    """Return the first of a rank's calls on some files."""
    is_ours = ranks_of_threads(trace) == rank
    parts: list[Events] = []
    for events in calls(trace, files, Op.OPEN, Op.READ, Op.CLOSE, Op.STAT, Op.FSTAT):
        parts.append(events[is_ours[events.thread]])
        if sum(map(len, parts)) >= SAMPLED_EVENTS:
            break
    return Events.joined(parts)[:SAMPLED_EVENTS]


def under_way(starts: NDArray[Any], ends: NDArray[Any], times: NDArray[Any]) -> Ints:
    """Return how many of some spans include each of the times. A span does not include its end."""
    return np.searchsorted(np.sort(starts), times, "right") - np.searchsorted(np.sort(ends), times, "right")


def idle_gaps(events: Events) -> Ints:
    """Return the time before each event but the first in which none was under way."""
    ended = np.maximum.accumulate(events.start_ns + events.duration_ns)
    return (events.start_ns[1:] - ended[:-1]).clip(0)


def weighted_median(values: NDArray[Any], weights: NDArray[Any]) -> int:
    """Return the lowest value at or below which half of the weight lies."""
    order = np.argsort(values)
    sums = np.cumsum(weights[order], dtype=np.float64)
    return int(values[order[np.searchsorted(sums, sums[-1] / 2)]])
