"""How the loading of a model is shown."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar

from dlio.documents import Json
from dlio.report.figure import Figure
from dlio.report.plotting import (
    AT_LEAST_ONE,
    BLUE,
    GREEN,
    GREY,
    MIB,
    NAMES_AXIS,
    ORANGE,
    bar_trace,
    chart,
    histogram_chart,
    integer_axis,
    line_trace,
    scaled,
)
from dlio.report.views.base import Mood, PhaseView, Row
from dlio.results.models.model_load import ModelLoad
from dlio.units import format_bytes, format_rate, format_seconds, plural

if TYPE_CHECKING:
    from dlio.planner.models import PlannedLoad

_LOAD_SECONDS = "model_load.load_seconds.mean"


def _model(part: "ModelLoad | PlannedLoad") -> str:
    return f"{format_bytes(part.model_bytes)}, {plural(part.tensors, 'tensor')} in {plural(part.files, 'file')}"


def _bytes_chart(load: ModelLoad) -> Iterator[Json]:
    parts = [
        ("Needed", load.weight_bytes, GREEN),
        ("Read", load.bytes_read, BLUE),
        ("Prefetched", load.prefetched_bytes, GREY),
        ("Fetched", load.network_bytes_read or load.device_bytes_read, ORANGE),
    ]
    names, sizes, colours = zip(*(part for part in parts if part[1] is not None), strict=True)
    bars = bar_trace("Bytes", names, scaled(sizes, MIB), BLUE) | {"marker": {"color": colours}}
    yield from chart("Bytes of all ranks (MiB)", [bars], NAMES_AXIS)


class ModelLoadView(PhaseView[ModelLoad, "PlannedLoad"]):
    name = "model_load"
    title = "Model loading"
    figures = (
        Figure(_LOAD_SECONDS, "Model load", "s", lower_is_better=True),
        Figure("model_load.bytes_per_second", "Model read", "MiB/s", MIB),
        Figure("model_load.read_amplification", "Read amplification", lower_is_better=True),
    )
    more_figures = (
        Figure("model_load.read_seconds.p99", "Model read p99", "ms", 1e3, lower_is_better=True),
        Figure("model_load.cached_percent", "Model cached", "%", lower_is_better=True),
    )
    deciding = (_LOAD_SECONDS,)  # A pattern that reads more than it needs has a high rate, and is no faster for that.
    tiles: ClassVar[Mapping[str, tuple[str, Callable[[float], str]]]] = {
        _LOAD_SECONDS: ("Time to load", format_seconds),
        "model_load.model_bytes": ("Model", format_bytes),
        "model_load.bytes_per_second": ("Model read", format_rate),
        "model_load.read_amplification": ("Read amplification", "{:.2f}".format),
        "model_load.cached_percent": ("Model in memory before", "{:.0f}%".format),
    }
    latencies: ClassVar[Mapping[str, str]] = {
        "A load": "model_load.load_seconds",
        "A read": "model_load.read_seconds",
        "An open": "model_load.open_seconds",
    }

    def plan_rows(self, planned: "PlannedLoad") -> Iterator[Row]:
        state = "to be generated" if planned.bytes_written else "found"
        ranks = plural(planned.ranks, "rank")
        weights = format_bytes(planned.largest_rank_bytes)
        ranges = plural(planned.largest_rank_ranges, "range")
        yield "Model", f"{_model(planned)}, {state} in {planned.folder}"
        yield "Load", f"{format_bytes(planned.bytes_read)} read by {ranks}, with the pattern {planned.pattern}"
        yield "Each rank", f"up to {weights} in {ranges}, through {format_bytes(planned.memory_bytes)} of buffers"

    def summary_rows(self, part: ModelLoad) -> Iterator[Row]:
        yield "Model", f"{_model(part)}, in {part.folder} ({part.file_system or 'unknown file system'})"
        mean = f", the mean of {part.loads:,}" * (part.loads > 1)
        how = f"{plural(len(part.per_rank), 'rank')}, {part.pattern}{', O_DIRECT' * part.odirect}"
        yield "Load", f"{format_seconds(part.seconds / part.loads)}{mean} ({how})"
        cached = "" if part.cached_percent is None else f", {part.cached_percent:.0f}% cached"
        read = f"{format_bytes(part.bytes_read)} at {format_rate(part.bytes_per_second)}"
        yield "Read", f"{read}, amplification {part.read_amplification:.2f}{cached}"
        median = format_seconds(part.read_seconds.p50 or 0)
        yield "Requests", f"{part.reads:,}, {median} at the median, p99 {format_seconds(part.read_seconds.p99 or 0)}"

    def headline(self, part: ModelLoad) -> tuple[Mood, str]:
        return "plain", f"The model loaded in {format_seconds(part.seconds / part.loads)}"

    def charts(self, part: ModelLoad) -> Iterator[Json]:
        rates = line_trace("Read", scaled(part.timeline.seconds), scaled(part.timeline.bytes_per_second, MIB), BLUE)
        axis = "Seconds of the last load" if part.loads > 1 else "Seconds of the load"
        yield from chart("Read (MiB/s)", [rates], axis, yaxis=AT_LEAST_ONE)
        yield from _bytes_chart(part)
        yield from histogram_chart("Reads", part.read_histogram, BLUE)
        if len(ranks := part.per_rank) > 1:
            times = scaled([rank.seconds for rank in ranks], 1 / part.loads)
            bars = bar_trace("Time", list(range(len(ranks))), times, GREEN)
            yield from chart("Time to load (s)", [bars], integer_axis("Rank"))
        if (count := len(part.each_seconds)) > 1:
            bars = bar_trace("Time", list(range(1, count + 1)), scaled(part.each_seconds), GREEN)
            yield from chart("Each load (s)", [bars], integer_axis("Load"))

    def rate_series(self, part: ModelLoad) -> dict[str, list[float | None]]:
        return {_LOAD_SECONDS: list(part.each_seconds)}
