"""How the replay of a trace is shown."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar

from dlio.documents import Json
from dlio.report.figure import Figure
from dlio.report.plotting import AT_LEAST_ONE, BLUE, GREEN, MIB, ORANGE, chart, histogram_chart, line_trace, scaled
from dlio.report.views.base import Mood, PhaseView, Row
from dlio.results.models.replay import RecordedJob, Replay
from dlio.results.models.steps import Spread
from dlio.results.verdict.replay import kept_pace
from dlio.units import format_bytes, format_rate, format_seconds, plural

if TYPE_CHECKING:
    from dlio.planner.models import PlannedReplay


def _job(job: RecordedJob) -> str:
    threads = f"{plural(job.threads, 'thread')} of {plural(job.ranks, 'rank')}"
    return f"{plural(job.calls, 'call')} by {threads} in {format_seconds(job.seconds)}, from {job.kind}"


def _files(job: RecordedJob) -> str:
    return f"{format_bytes(job.file_bytes)} in {plural(job.files, 'file')}"


def _times(count: int, noun: str, seconds: Spread) -> str:
    return f"{plural(count, noun)}, median {format_seconds(seconds.p50 or 0)}, p99 {format_seconds(seconds.p99 or 0)}"


def _signed_seconds(seconds: float) -> str:
    return "-" * (seconds < 0) + format_seconds(abs(seconds))


class ReplayView(PhaseView[Replay, "PlannedReplay"]):
    name = "replay"
    title = "Replay"
    figures = (
        Figure("replay.seconds", "Replay", "s", lower_is_better=True),
        Figure("replay.behind_seconds", "Behind", "s", lower_is_better=True),
        Figure("replay.read_bytes_per_second", "Replay read", "MiB/s", MIB),
        Figure("replay.write_bytes_per_second", "Replay write", "MiB/s", MIB),
    )
    more_figures = (
        Figure("replay.call_seconds", "Time in calls", "s", lower_is_better=True),
        Figure("replay.read_seconds.p99", "Replay read p99", "ms", 1e3, lower_is_better=True),
        Figure("replay.write_seconds.p99", "Replay write p99", "ms", 1e3, lower_is_better=True),
        Figure("replay.cached_percent", "Replay cached", "%", lower_is_better=True),
    )
    deciding = ("replay.seconds",)
    tiles: ClassVar[Mapping[str, tuple[str, Callable[[float], str]]]] = {
        "replay.seconds": ("Time of the replay", format_seconds),
        "replay.behind_seconds": ("Behind the job", _signed_seconds),
        "replay.read_bytes_per_second": ("Read", format_rate),
        "replay.write_bytes_per_second": ("Written", format_rate),
        "replay.cached_percent": ("Read from memory", "{:.0f}%".format),
    }
    latencies: ClassVar[Mapping[str, str]] = {
        "A read": "replay.read_seconds",
        "A write": "replay.write_seconds",
        "A sync": "replay.sync_seconds",
        "An open": "replay.open_seconds",
        "Another call": "replay.metadata_seconds",
        "A call's delay": "replay.call_behind_seconds",
    }

    def plan_rows(self, planned: "PlannedReplay") -> Iterator[Row]:
        job = planned.job
        yield "Trace", _job(job)
        yield "Files", f"{_files(job)} to make in {planned.folder}, which needs {format_bytes(planned.space_bytes)}"
        yield "Replay", f"{format_bytes(job.bytes_read)} read and {format_bytes(job.bytes_written)} written"
        yield "Each rank", f"up to {format_bytes(planned.memory_bytes)} of buffers"

    def summary_rows(self, part: Replay) -> Iterator[Row]:
        yield "Trace", _job(part.job)
        yield "Files", f"{_files(part.job)}, made in {part.folder} ({part.file_system or 'unknown file system'})"
        yield "Replay", f"{plural(part.calls, 'call')} in {format_seconds(part.seconds)}, at speed {part.speed:g}"
        if part.behind_seconds is not None:
            most = format_seconds(part.call_behind_seconds.max or 0)
            yield "Behind", f"{_signed_seconds(part.behind_seconds)} at the end, and {most} at the most"
        if part.reads:
            cached = "" if part.cached_percent is None else f", {part.cached_percent:.0f}% cached"
            moved = f"{format_bytes(part.bytes_read)} at {format_rate(part.read_bytes_per_second)}{cached}"
            yield "Read", f"{moved}; {_times(part.reads, 'request', part.read_seconds)}"
        if part.writes:
            moved = f"{format_bytes(part.bytes_written)} at {format_rate(part.write_bytes_per_second)}"
            yield "Written", f"{moved}; {_times(part.writes, 'request', part.write_seconds)}"
        others = f"{plural(part.syncs, 'sync')}; {plural(part.metadata_calls, 'other call')}"
        yield "Metadata", f"{_times(part.opens, 'open', part.open_seconds)}; {others}"

    def headline(self, part: Replay) -> tuple[Mood, str]:
        if part.behind_seconds is None:
            return "plain", f"{plural(part.calls, 'call')} in {format_seconds(part.seconds)}"
        return ("good", "The replay kept the job's pace") if kept_pace(part) else ("poor", "The replay fell behind")

    def charts(self, part: Replay) -> Iterator[Json]:
        timeline = part.timeline
        seconds = scaled(timeline.seconds)
        axis = "Seconds of the replay"
        rates = [
            line_trace("Read", seconds, scaled(timeline.read_bytes_per_second, MIB), BLUE),
            line_trace("Written", seconds, scaled(timeline.write_bytes_per_second, MIB), GREEN),
        ]
        yield from chart("Read and written (MiB/s)", rates, axis, yaxis=AT_LEAST_ONE)
        if timeline.behind_seconds:
            behind = line_trace("Behind", seconds, scaled(timeline.behind_seconds), ORANGE)
            yield from chart("Behind the job (s)", [behind], axis)
        yield from histogram_chart("Reads", part.read_histogram, BLUE)
        yield from histogram_chart("Writes", part.write_histogram, GREEN)
