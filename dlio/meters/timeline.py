"""Records throughput and queue depth over time, in a size that does not grow with the run."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from dlio._native.steps import StepLoop
from dlio.threads import start_thread

MOST_INTERVALS = 200
SHORTEST_SECONDS = 0.025
_LONGEST_NAP_SECONDS = 0.25

SILENT_SECONDS = 1.0  # If no request is answered for this long, the storage may have an outage.
MOST_SILENCES = 1000
MOST_SPANS = 3000


class ReadProgress(NamedTuple):
    """How far an epoch's reading is."""

    bytes_read: int = 0
    read_at: float = 0  # when the last of them arrived, by time.perf_counter
    ready_batches: int = 0


class EpochProbe(Protocol):
    """An epoch, as another thread may look at it."""

    def progress(self) -> ReadProgress: ...

    def probe(self) -> Iterable[tuple[float, object]]:
        """Return the calls under way, each with its seconds so far. It raises if the reading has failed."""


class Point(NamedTuple):
    """Totals since the first epoch began, so that dropping a point loses only detail."""

    seconds: float = 0
    bytes_read: int = 0
    batch_seconds: float = 0  # the queue's depth, integrated
    stepped_seconds: float = 0  # When the last step ended, so that a long step's samples can be spread over it.
    samples: int = 0
    read_seconds: float = 0  # When the last request ended, so that a long request's bytes can be spread over it.


@dataclass(eq=False, repr=False)
class RankTimeline:
    """What one rank did over time."""

    unix_seconds: float | None = None
    points: list[Point] = field(default_factory=lambda: [Point()])
    spans: list[tuple[str, float, float]] = field(default_factory=list)
    silences: dict[str, list[tuple[float, float]]] = field(default_factory=dict)  # starts and ends, by split
    suspended_seconds: float = 0  # in which the sampling thread, and so probably the process, did not run


class _OutageDetector:
    """Notes the stretches in which one call did not return, or calls came and went and brought no bytes."""

    def __init__(self, found: list[tuple[float, float]], start: float) -> None:
        self._found = found
        self._awake_since = start
        self._fruitless_since = start

    def woke(self, now: float) -> None:
        """The process did not run until `now`, so the storage may have answered long ago."""
        self._awake_since = now

    def look(self, now: float, calls: Sequence[float], *, fruitless: bool) -> None:
        if not calls or not fruitless:
            self._fruitless_since = now
        start = max(self._awake_since, min(self._fruitless_since, now - max(calls, default=0)))
        if now - start < SILENT_SECONDS:
            return
        if self._found and start <= self._found[-1][1]:
            self._found[-1] = (self._found[-1][0], now)
        elif len(self._found) < MOST_SILENCES:
            self._found.append((start, now))


def _calls_of(epoch: EpochProbe) -> list[float]:
    try:
        return [seconds for seconds, _ in epoch.probe()]
    except Exception:  # the steps' thread reports the failure
        return []


class TimelineRecorder:
    """Fills a timeline from a thread of its own, which also sees what happens during a long step or stall."""

    def __init__(self, timeline: RankTimeline) -> None:
        self._timeline = timeline
        self._now = Point()
        self._origin = 0.0
        self._interval = SHORTEST_SECONDS

    def on_timeline(self, moment: float) -> float:
        """Convert a time by `time.perf_counter`."""
        return moment - self._origin

    def span(self, name: str, start: float, end: float) -> None:
        """Times are by `time.perf_counter`."""
        if len(self._timeline.spans) < MOST_SPANS:
            self._timeline.spans.append((name, self.on_timeline(start), self.on_timeline(end)))

    def _keep(self) -> None:
        points = self._timeline.points
        points.append(self._now)
        if len(points) > 2 * MOST_INTERVALS:
            self._interval = max(self._interval, self._now.seconds / MOST_INTERVALS)
            points[1:] = {point.seconds // self._interval: point for point in points}.values()

    @contextmanager
    def following(
        self, steps: StepLoop, epoch: EpochProbe, split: str, show: Callable[[int], None], *, foreign_loader: bool
    ) -> Iterator[Callable[[], None]]:
        """Follow an epoch and `show` its steps. Yield what to call as its time begins, on all ranks at once."""
        before = self._now
        ended = threading.Event()
        silences: _OutageDetector | None = None

        def begin() -> None:
            nonlocal silences
            if self._timeline.unix_seconds is None:
                self._timeline.unix_seconds = time.time()
                self._origin = steps.began
            start = steps.began - self._origin
            self._now = before._replace(seconds=start, stepped_seconds=start, read_seconds=start)
            self._keep()
            silences = _OutageDetector(self._timeline.silences.setdefault(split, []), start)

        def look(least_seconds: float) -> None:
            if not silences:
                return
            last = self._now
            bytes_read, read_at, ready = epoch.progress()
            bytes_read += before.bytes_read
            calls = _calls_of(epoch)
            now = time.perf_counter() - self._origin
            if now - last.seconds > SILENT_SECONDS:
                self._timeline.suspended_seconds += now - last.seconds
                silences.woke(now)
            if steps.samples or not foreign_loader:  # the wait for a framework's first batch is its start
                silences.look(now, calls, fruitless=bytes_read == last.bytes_read and not foreign_loader)
            if bytes_read > last.bytes_read:
                read_seconds = max(last.read_seconds, read_at - self._origin)
            else:
                read_seconds = max(last.read_seconds, now - max(calls, default=0))
            queued = last.batch_seconds + ready * (now - last.seconds)
            stepped = steps.began - self._origin
            self._now = Point(now, bytes_read, queued, stepped, before.samples + steps.samples, read_seconds)
            if now - self._timeline.points[-1].seconds >= least_seconds:
                self._keep()

        def watch() -> None:
            while not ended.wait(min(self._interval, _LONGEST_NAP_SECONDS)):
                look(self._interval)
                show(steps.step_seconds.count + steps.empty_steps)

        thread = start_thread("timeline", watch)
        try:
            yield begin
        finally:
            ended.set()
            thread.join()
            look(0)
