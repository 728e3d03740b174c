"""Times in which the storage did not answer, which would otherwise pass for a slow mean."""

from collections.abc import Sequence
from datetime import UTC, datetime

from dlio.meters.timeline import SILENT_SECONDS, RankTimeline
from dlio.results.models.io import Io
from dlio.results.models.steps import Outage, Times
from dlio.units import format_seconds, plural

_TIMES_THE_USUAL = 10
_MOST_STUCK = 0.25  # of the requests. If more take that long, it is how this storage works.
_MOST_STUCK_STEPS = 0.05  # the same for a loader that shows no requests
_FEWEST_STEPS = 10
_MOST_NAMED = 3


def _merged(silences: list[tuple[float, float]]) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
    for start, end in sorted(silences):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _usual_seconds(histogram: Sequence[Sequence[float]]) -> float | None:
    """Return the mean time of the requests that were not stuck, or None if too many were."""
    quick = [(high, count) for _, high, count in histogram if high <= SILENT_SECONDS]
    requests = sum(count for _, count in quick)
    if not requests or requests < (1 - _MOST_STUCK) * sum(count for *_, count in histogram):
        return None
    return sum(seconds * count for seconds, count in quick) / requests


def _are_rare(silences: int, steps: int) -> bool:
    """Return whether so many long waits for someone else's loader stand out among its steps."""
    return steps >= _FEWEST_STEPS and silences <= max(1, _MOST_STUCK_STEPS * steps)


def _outage(start: float, end: float, origin: float | None) -> Outage:
    """Return an entry of `outages`, from Unix times. `origin` is that of the timeline, if the run has one."""
    started = datetime.fromtimestamp(start, UTC).isoformat(timespec="seconds")
    return Outage(started=started, start_seconds=None if origin is None else start - origin, seconds=end - start)


def outages_of(silences: list[tuple[float, float]], origin: float | None) -> list[Outage]:
    """Return the entries for the silences of all hosts, which are in Unix time."""
    return [_outage(start, end, origin) for start, end in _merged(silences)]


def find_outages(timelines: Sequence[RankTimeline], split: str, io: Io, steps: Times) -> list[Outage]:
    """Return the silences of any rank that stand out from the other requests of a split."""
    silences = _merged([(start, end) for timeline in timelines for start, end in timeline.silences.get(split, ())])
    if not silences:
        return []
    if io.read_histogram is not None:
        usual = _usual_seconds(io.read_histogram + (io.open_histogram or []))
    elif _are_rare(len(silences), steps.steps):
        usual = max(0, (steps.stall_seconds or 0) - sum(end - start for start, end in silences)) / steps.steps
    else:
        usual = None
    origin = timelines[0].unix_seconds or 0
    return [
        _outage(origin + start, origin + end, origin)
        for start, end in silences
        if usual is not None and end - start >= _TIMES_THE_USUAL * usual
    ]


def _when(outage: Outage) -> str:
    into = "" if outage.start_seconds is None else f", {outage.start_seconds:.1f} s into the run"
    return f"for {format_seconds(outage.seconds)}{into} ({outage.started})"


def describe_outages(outages: Sequence[Outage], subject: str = "the storage") -> str:
    longest = sorted(outages, key=lambda outage: -outage.seconds)[:_MOST_NAMED]
    times = [_when(outage) for outage in outages if outage in longest]
    were = "was an outage" if len(outages) == 1 else f"were {plural(len(outages), 'outage')}"
    among = ", among others" if len(outages) > _MOST_NAMED else ""
    return f"There {were}: {subject} did not answer {', and '.join(times)}{among}."
