"""The result's `timeline`: throughput and queue depth over time, in a size that does not grow with the run."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dlio._native.steps import Steps

MOST_INTERVALS = 200
_SHORTEST_SECONDS, _LONGEST_NAP_SECONDS = 0.025, 0.25

Gauge = Callable[[], tuple[int, int]]  # an epoch's bytes read so far, and its batches that are ready


class Point(NamedTuple):
    """Totals since the first epoch began, so that dropping a point loses only detail."""

    seconds: float = 0
    bytes_read: int = 0
    batch_seconds: float = 0  # the queue's depth, integrated
    stepped_seconds: float = 0  # when `samples` was reached: a long step's samples are spread over its time
    samples: int = 0


@dataclass
class Timeline:
    """One rank's."""

    unix_seconds: float | None = None
    points: list[Point] = field(default_factory=lambda: [Point()])
    spans: list[tuple[str, float, float]] = field(default_factory=list)


class Sampler:
    """Fills a timeline from a thread of its own, which also sees what happens during a long step or stall."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._now, self._origin, self._interval = timeline, Point(), 0.0, _SHORTEST_SECONDS

    def span(self, name: str, start: float, end: float) -> None:
        """Times are by `time.perf_counter`."""
        self._timeline.spans.append((name, start - self._origin, end - self._origin))

    def _keep(self) -> None:
        points = self._timeline.points
        points.append(self._now)
        if len(points) > 2 * MOST_INTERVALS:
            self._interval = max(self._interval, self._now.seconds / MOST_INTERVALS)
            points[1:] = {point.seconds // self._interval: point for point in points}.values()

    @contextmanager
    def following(self, steps: Steps, gauge: Gauge) -> Iterator[Callable[[], None]]:
        """Follow an epoch. Yield what to call as its time begins, which it does on all ranks at once."""
        before, begun, ended = self._now, False, threading.Event()

        def begin() -> None:
            nonlocal begun
            if self._timeline.unix_seconds is None:
                self._timeline.unix_seconds, self._origin = time.time(), steps.began
            start = steps.began - self._origin
            self._now = Point(start, before.bytes_read, before.batch_seconds, start, before.samples)
            self._keep()
            begun = True

        def look(least_seconds: float) -> None:
            if not begun:
                return
            (bytes_read, ready), now = gauge(), time.perf_counter() - self._origin
            queued = self._now.batch_seconds + ready * (now - self._now.seconds)
            stepped, samples = steps.began - self._origin, before.samples + steps.samples
            self._now = Point(now, before.bytes_read + bytes_read, queued, stepped, samples)
            if now - self._timeline.points[-1].seconds >= least_seconds:
                self._keep()

        def watch() -> None:
            while not ended.wait(min(self._interval, _LONGEST_NAP_SECONDS)):
                look(self._interval)

        thread = threading.Thread(target=watch, name="dlio-timeline", daemon=True)
        thread.start()
        try:
            yield begin
        finally:
            ended.set()
            thread.join()
            look(0)


def timeline_section(timelines: Sequence[Timeline], *, counted: bool) -> dict[str, Any] | None:
    """Merge the ranks' timelines. The reads and the queue of someone else's loader are not `counted`."""
    if not (seconds := max(timeline.points[-1].seconds for timeline in timelines)):
        return None
    count = min(MOST_INTERVALS, math.ceil(seconds / (2 * _SHORTEST_SECONDS)))
    edges, interval = np.linspace(0, seconds, count + 1), seconds / count
    totals = []
    for timeline in timelines:
        at, bytes_read, queued, stepped, samples = np.array(timeline.points).T
        totals.append([np.interp(edges, *pair) for pair in ((stepped, samples), (at, bytes_read), (at, queued))])
    samples, bytes_read, queued = np.diff(totals).transpose(1, 0, 2) / interval

    def listed(values: Any, known: bool = counted) -> list[float] | None:
        return [float(f"{value:.6g}") for value in values] if known else None

    return {
        "unix_seconds": timelines[0].unix_seconds,
        "interval_seconds": interval,
        "seconds": listed(edges[1:], True),
        "samples_per_second": listed(samples.sum(0), True),
        "bytes_per_second": listed(bytes_read.sum(0)),
        "queued_batches": listed(queued.mean(0)),
        "least_queued_batches": listed(queued.min(0)),
        "spans": [dict(zip(("name", "start_seconds", "end_seconds"), s, strict=True)) for s in timelines[0].spans],
    }
