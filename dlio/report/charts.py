"""The charts of one run, as Plotly's JSON. No label holds users' text, which Plotly would read as markup."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlio.documents import Json
from dlio.report.record import THROUGHPUT, RunRecord, dig, number
from dlio.results.models.checkpoint import Checkpoints, Transfer
from dlio.results.models.run import Rank, RunResult
from dlio.results.models.steps import HistogramBins
from dlio.results.models.system import HostMonitor
from dlio.results.models.timeline import Span, Timeline
from dlio.results.time_breakdown import PARTS
from dlio.units import format_seconds

_GREEN = "#2a9d78"
_ORANGE = "#e0702b"
_SAND = "#f0b779"
_PURPLE = "#8a63c9"
_BLUE = "#2f6fd0"
_GREY = "#aab2bd"
_MIB = 2**-20
_GIB = 2**-30
_MOST_BARS = 64  # beyond this, one area is drawn in place of a shape for each rank
_MOST_SPANS = 200
_PART_COLOURS = dict(zip(PARTS, (_GREEN, _GREY, _ORANGE, _PURPLE, _BLUE), strict=True))
_AT_LEAST_ONE = {"autorangeoptions": {"include": [1]}}  # so that a flicker does not fill a chart
_SPAN_COLOURS = {"evaluation": "#d6e3f7", "checkpoint": "#e4daf4"}
# The title and the scale of each chart, and the names of its series.
_MONITOR = (
    ("CPU (% of the host)", 1, {"cpu_percent": "Busy", "iowait_percent": "Waiting for I/O"}),
    (
        "Memory (GiB)",
        _GIB,
        {"memory_used_bytes": "Used", "page_cache_bytes": "Page cache", "process_resident_bytes": "Ranks"},
    ),
    ("Disks (MiB/s)", _MIB, {"disk_read_bytes_per_second": "Read", "disk_write_bytes_per_second": "Written"}),
    (
        "Network (MiB/s)",
        _MIB,
        {"network_receive_bytes_per_second": "Received", "network_send_bytes_per_second": "Sent"},
    ),
    ("GPU use (%)", 1, {"use_percent": "Use"}),
    ("GPU memory (GiB)", _GIB, {"memory_bytes": "Used"}),
    ("GPU power (W)", 1, {"power_watts": "Power"}),
)


def _scaled(values: Sequence[Any], scale: float = 1) -> list[float | None]:
    return [None if number(value) is None else float(f"{value * scale:.6g}") for value in values]


def _chart(title: str, traces: list[Json], x: str | Json, **layout: Any) -> Iterator[Json]:
    """Yield a chart, unless it would be empty."""
    if traces := [trace for trace in traces if any(value is not None for value in trace["y"])]:
        axis = x if isinstance(x, dict) else {"title": {"text": x}}
        # The page writes the legend. Plotly's own squeezes a small chart when it wraps.
        named = [trace for trace in traces if traces[1:] and dig(trace, "line.dash") != "dot"]
        legend = {trace["name"]: dig(trace, "line.color") or trace["marker"]["color"] for trace in named}
        legend |= {shape["name"]: shape["fillcolor"] for shape in layout.get("shapes", ()) if "name" in shape}
        yield {"title": title, "legend": legend, "data": traces, "layout": {"xaxis": axis} | layout}


def _line(name: str, x: Sequence[Any], y: Sequence[Any], colour: str, dash: str = "solid") -> Json:
    mode = "lines" if len(x) > 2 else "lines+markers"
    return {"name": name, "x": x, "y": y, "mode": mode, "line": {"color": colour, "dash": dash}}


def _bars(name: str, x: Sequence[Any], y: Sequence[Any], colour: str) -> Json:
    if len(x) <= _MOST_BARS:
        return {"name": name, "x": x, "y": y, "type": "bar", "marker": {"color": colour}}
    line = {"color": colour, "width": 0.5, "shape": "hvh"}
    return {"name": name, "x": x, "y": y, "stackgroup": "all", "fillcolor": colour, "line": line}


def _integer_axis(title: str, count: int) -> Json:
    """Return an axis whose ticks are whole numbers."""
    return {"title": {"text": title}} | ({"dtick": 1} if count < 12 else {})


def _share_bars(title: str, parts: list[tuple[str, float, str]]) -> Iterator[Json]:
    """Yield a chart with a bar for each part, which is a name, its seconds and a colour."""
    total = sum(max(seconds, 0) for _, seconds, _ in parts)
    shown = [part for part in parts if part[1] > total / 2000]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": [name for name, _, _ in shown],
        "x": [seconds for _, seconds, _ in shown],
        "text": [f"{seconds / total:.1%}, {format_seconds(seconds)}" for _, seconds, _ in shown],
        "marker": {"color": [colour for _, _, colour in shown]},
        "textposition": "auto",
        "textangle": 0,
    }
    names = {"autorange": "reversed", "showgrid": False}
    axis = {"visible": False, "range": [0, total]}
    size = {"height": 12 + 28 * len(shown), "margin": {"l": 165, "b": 4}}
    yield from _chart(title, [bars], axis, yaxis=names, hovermode=False, barmode="group", **size)


def _time_shares(record: RunRecord) -> Iterator[Json]:
    def seconds(key: str) -> float:
        return record.figures.get(f"{key}seconds", 0)

    train = {name: record.figures.get(f"train.{name}", 0) for name in PARTS}
    of_steps = [(words.capitalize(), train[name], _PART_COLOURS[name]) for name, words in PARTS.items()]
    yield from _share_bars("The steps, as the mean over ranks", of_steps)
    beside_steps = [
        ("Evaluating", seconds("evaluation."), "#86cdb5"),
        ("Writing checkpoints", 0 if seconds("train.") else seconds("checkpoint.write_"), _BLUE),
        ("Restores", seconds("checkpoint.read_"), "#7fb0ee"),
    ]
    yield from _share_bars("Outside the steps", beside_steps)
    of_readers = [
        ("Reading", seconds("io.reading_"), _BLUE),
        ("Opening", seconds("io.opening_"), _SAND),
        ("Decoding", seconds("io.decode_"), _PURPLE),
        ("Preprocessing", seconds("io.preprocess_"), _GREY),
    ]
    yield from _share_bars("The readers, summed over threads", of_readers)


def _span_shapes(spans: Sequence[Span]) -> list[Json]:
    """Shade checkpoints and evaluations and mark each epoch's start, unless they would cover the chart."""
    if len(spans) > _MOST_SPANS:
        return []
    shapes = []
    for span in spans:
        start, end = _scaled([span.start_seconds, span.end_seconds])
        shape = {"yref": "paper", "y0": 0, "y1": 1, "x0": start, "x1": end, "layer": "below"}
        if colour := _SPAN_COLOURS.get(span.name):
            shapes.append(shape | {"name": span.name.capitalize(), "fillcolor": colour, "line": {"width": 0}})
        elif start and len(spans) <= _MOST_SPANS / 4:
            shapes.append(shape | {"type": "line", "x1": start, "line": {"color": _GREY, "width": 1, "dash": "dot"}})
    return shapes


def _by_epoch(record: RunRecord) -> Iterator[Json]:
    epochs = list(range(1, len(record.epochs) + 1))
    for key, title in ((THROUGHPUT, "Samples a second"), ("train.au_percent", "Utilisation (%)")):
        bars = _bars(title, epochs, [epoch.get(key) for epoch in record.epochs], _BLUE)
        yield from _chart(f"{title}, by epoch", [bars], _integer_axis("Epoch", len(epochs)))


def _over_time(timeline: Timeline, ranks: int) -> Iterator[Json]:
    def line(name: str, values: Sequence[float] | None, colour: str, scale: float = 1) -> Json:
        return _line(name, _scaled(timeline.seconds), _scaled(values or [], scale), colour)

    queue = [line("Mean", timeline.queued_batches, _PURPLE)]
    if ranks > 1:
        queue.append(line("Least", timeline.least_queued_batches, _ORANGE))
    shapes = _span_shapes(timeline.spans)
    for title, traces in (
        ("Samples a second", [line("Samples", timeline.samples_per_second, _GREEN)]),
        ("Read (MiB/s)", [line("Read", timeline.bytes_per_second, _BLUE, _MIB)]),
        ("Queued batches", queue),
    ):
        yield from _chart(title, traces, "Seconds of training", shapes=shapes, yaxis=_AT_LEAST_ONE)


def _histogram(title: str, bins: HistogramBins | None, colour: str) -> Iterator[Json]:
    rows = [row for row in bins or () if all(map(number, row)) and min(row) > 0]  # 0 has no logarithm.
    if not rows:
        return
    lows, highs, counts = np.array(rows, float).T
    # Bars on a logarithmic axis have no one width, so the axis is linear and holds the logarithms.
    left = np.log10(lows)
    right = np.log10(highs)
    bars = {
        "type": "bar",
        "x": _scaled(((left + right) / 2).tolist()),
        "width": _scaled((right - left).tolist()),
        "y": _scaled((100 * counts / counts.sum()).tolist()),
        "hovertext": [f"{format_seconds(low)} to {format_seconds(high)}: {count:,.0f}" for low, high, count in rows],
        "hoverinfo": "text",
        "marker": {"color": colour, "line": {"color": "white", "width": 0.5}},
    }
    least = left.min() - 0.3
    most = right.max() + 0.3
    steps = (1, 2, 5) if most - least < 2.5 else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(least), math.ceil(most)) for step in steps]
    axis = {"tickvals": np.log10(ticks).tolist(), "ticktext": list(map(format_seconds, ticks)), "range": [least, most]}
    yield from _chart(title, [bars], axis, yaxis={"ticksuffix": "%"}, hovermode="x", margin={"b": 30})


def _latency(result: RunResult) -> Iterator[Json]:
    if result.io:
        yield from _histogram("Reads", result.io.read_histogram, _BLUE)
        yield from _histogram("Opens", result.io.open_histogram, _SAND)
    if result.train:
        yield from _histogram("Steps", result.train.step_histogram, _GREEN)


def _ranks(ranks: Sequence[Rank]) -> Iterator[Json]:
    if len(ranks) < 2:
        return

    def bars(name: str, values: Sequence[float | None], colour: str, scale: float = 1) -> Json:
        return _bars(name, list(range(len(ranks))), _scaled(values, scale), colour)

    times = [
        bars("Compute", [rank.compute_seconds for rank in ranks], _GREEN),
        bars("Stall", [rank.stall_seconds for rank in ranks], _ORANGE),
        bars("Sync", [rank.sync_seconds for rank in ranks], _PURPLE),
        bars("Late", [rank.late_seconds for rank in ranks], _GREY),
    ]
    axis = _integer_axis("Rank", len(ranks))
    yield from _chart("Time (s)", times, axis)
    yield from _chart("Read (MiB)", [bars("Read", [rank.bytes_read for rank in ranks], _BLUE, _MIB)], axis)
    yield from _chart("CPU time (s)", [bars("CPU time", [rank.cpu_seconds for rank in ranks], _GREY)], axis)


def _transfer_rates(title: str, transfers: Sequence[Transfer], colour: str) -> Iterator[Json]:
    rates = _scaled([transfer.bytes_per_second for transfer in transfers], _MIB)
    bars = _bars(title, list(range(1, len(rates) + 1)), rates, colour)
    yield from _chart(title, [bars], _integer_axis("Checkpoint", len(rates)))


def _checkpoints(section: Checkpoints) -> Iterator[Json]:
    writes_title = "Writes (MiB/s), not durable" if section.durable is False else "Writes (MiB/s)"
    yield from _transfer_rates(writes_title, section.writes, _BLUE)
    yield from _transfer_rates("Restores (MiB/s)", section.reads, _GREEN)


def _monitor_lines(hosts: Sequence[HostMonitor], field: str, name: str, scale: float, colour: str) -> list[Json]:
    """Draw a field of the hosts or of their GPUs. Several series are drawn as their mean and their highest."""
    found = []
    for host in hosts:
        for source in (host, *(host.gpus or ())):
            pairs = zip(host.seconds or (), getattr(source, field, None) or (), strict=False)
            if points := [pair for pair in pairs if None not in map(number, pair)]:
                found.append(np.array(points, float).T)
    if not found:
        return []
    times = max(found, key=np.size)[0]
    values = np.array([np.interp(times, *series) for series in found])
    x = _scaled(times.tolist())
    mean = _scaled(values.mean(0).tolist(), scale)
    most = _scaled(values.max(0).tolist(), scale)
    if len(found) == 1:
        return [_line(name, x, mean, colour)]
    return [_line(name, x, mean, colour), _line(f"{name}, highest", x, most, colour, "dot")]


def _monitor(hosts: Sequence[HostMonitor]) -> Iterator[Json]:
    for title, scale, names in _MONITOR:
        traces = []
        for (field, name), colour in zip(names.items(), (_BLUE, _ORANGE, _GREEN), strict=False):
            traces += _monitor_lines(hosts, field, name, scale, colour)
        yield from _chart(title, traces, "Seconds of the whole run", yaxis=_AT_LEAST_ONE)


def of_run(record: RunRecord) -> dict[str, list[Json]]:
    """Return the charts of each section of the page. Another tool's run has only the first two sections."""
    result = record.result if isinstance(record.result, RunResult) else None
    over_time = _over_time(result.timeline, result.ranks) if result and result.timeline else _by_epoch(record)
    return {
        "time": list(_time_shares(record)),
        "over_time": list(over_time),
        "latency": list(_latency(result)) if result else [],
        "ranks": list(_ranks(result.per_rank)) if result and result.per_rank else [],
        "checkpoints": list(_checkpoints(result.checkpoint)) if result and result.checkpoint else [],
        "monitor": list(_monitor(result.monitor)) if result and result.monitor else [],
    }
