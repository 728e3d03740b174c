"""The charts of one run, as Plotly's JSON. No label holds users' text, which Plotly would read as markup."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlio.report.record import DURABLE, THROUGHPUT, Document, RunRecord, dig, listed, number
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
_OF_A_STEP = {
    "Compute": ("compute_seconds", _GREEN),
    "Stall": ("stall_seconds", _ORANGE),
    "Sync": ("sync_seconds", _PURPLE),
    "Late": ("late_seconds", _GREY),
}
_AT_LEAST_ONE = {"autorangeoptions": {"include": [1]}}  # so that a flicker does not fill a chart
_SPANS = {"evaluation": "#d6e3f7", "checkpoint": "#e4daf4"}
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


def _chart(title: str, traces: list[Document], x: str | Document, **layout: Any) -> Iterator[Document]:
    """Yield a chart, unless it would be empty."""
    if traces := [trace for trace in traces if any(value is not None for value in trace["y"])]:
        axis = x if isinstance(x, dict) else {"title": {"text": x}}
        # The page writes the legend. Plotly's own squeezes a small chart when it wraps.
        named = [trace for trace in traces if traces[1:] and dig(trace, "line.dash") != "dot"]
        legend = {trace["name"]: dig(trace, "line.color") or trace["marker"]["color"] for trace in named}
        legend |= {shape["name"]: shape["fillcolor"] for shape in layout.get("shapes", ()) if "name" in shape}
        yield {"title": title, "legend": legend, "data": traces, "layout": {"xaxis": axis} | layout}


def _line(name: str, x: Sequence[Any], y: Sequence[Any], colour: str, dash: str = "solid") -> Document:
    mode = "lines" if len(x) > 2 else "lines+markers"
    return {"name": name, "x": x, "y": y, "mode": mode, "line": {"color": colour, "dash": dash}}


def _bars(name: str, x: Sequence[Any], y: Sequence[Any], colour: str) -> Document:
    if len(x) <= _MOST_BARS:
        return {"name": name, "x": x, "y": y, "type": "bar", "marker": {"color": colour}}
    line = {"color": colour, "width": 0.5, "shape": "hvh"}
    return {"name": name, "x": x, "y": y, "stackgroup": "all", "fillcolor": colour, "line": line}


def _integer_axis(title: str, count: int) -> Document:
    """An axis of whole numbers."""
    return {"title": {"text": title}} | ({"dtick": 1} if count < 12 else {})


def _shares(title: str, parts: list[tuple[str, float, str]]) -> Iterator[Document]:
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


def _time(record: RunRecord) -> Iterator[Document]:
    def seconds(key: str) -> float:
        return record.figures.get(f"{key}seconds", 0)

    train = {name: record.figures.get(f"train.{name}", 0) for name in PARTS}
    of_steps = [(words.capitalize(), train[name], _PART_COLOURS[name]) for name, words in PARTS.items()]
    yield from _shares("The steps, as the mean over ranks", of_steps)
    beside_steps = [
        ("Evaluating", seconds("evaluation."), "#86cdb5"),
        ("Writing checkpoints", 0 if seconds("train.") else seconds("checkpoint.write_"), _BLUE),
        ("Restores", seconds("checkpoint.read_"), "#7fb0ee"),
    ]
    yield from _shares("Outside the steps", beside_steps)
    of_readers = [
        ("Reading", seconds("io.reading_"), _BLUE),
        ("Opening", seconds("io.opening_"), _SAND),
        ("Decoding", seconds("io.decode_"), _PURPLE),
        ("Preprocessing", seconds("io.preprocess_"), _GREY),
    ]
    yield from _shares("The readers, summed over threads", of_readers)


def _spans(timeline: Document) -> list[Document]:
    """Shade checkpoints and evaluations and mark each epoch's start, unless they would cover the chart."""
    shapes = []
    spans = listed(timeline, "spans")
    for span in spans if len(spans) <= _MOST_SPANS else ():
        name = str(dig(span, "name"))
        (start, end) = _scaled([dig(span, "start_seconds"), dig(span, "end_seconds")])
        shape = {"yref": "paper", "y0": 0, "y1": 1, "x0": start, "x1": end, "layer": "below"}
        if name in _SPANS:
            shapes.append(shape | {"name": name.capitalize(), "fillcolor": _SPANS[name], "line": {"width": 0}})
        elif start and len(spans) <= _MOST_SPANS / 4:
            shapes.append(shape | {"type": "line", "x1": start, "line": {"color": _GREY, "width": 1, "dash": "dot"}})
    return shapes


def _over_time(record: RunRecord) -> Iterator[Document]:
    if not (timeline := dig(record.result, "timeline")):
        epochs = list(range(1, len(record.epochs) + 1))
        for key, title in ((THROUGHPUT, "Samples a second"), ("train.au_percent", "Utilisation (%)")):
            bars = _bars(title, epochs, [epoch.get(key) for epoch in record.epochs], _BLUE)
            yield from _chart(f"{title}, by epoch", [bars], _integer_axis("Epoch", len(epochs)))
        return

    def line(name: str, key: str, colour: str, scale: float = 1) -> Document:
        return _line(name, _scaled(listed(timeline, "seconds")), _scaled(listed(timeline, key), scale), colour)

    queue = [line("Mean", "queued_batches", _PURPLE)]
    if record.settings.get("ranks") != 1:
        queue.append(line("Least", "least_queued_batches", _ORANGE))
    shapes = _spans(timeline)
    for title, traces in (
        ("Samples a second", [line("Samples", "samples_per_second", _GREEN)]),
        ("Read (MiB/s)", [line("Read", "bytes_per_second", _BLUE, _MIB)]),
        ("Queued batches", queue),
    ):
        yield from _chart(title, traces, "Seconds of training", shapes=shapes, yaxis=_AT_LEAST_ONE)


def _histogram(title: str, bins: list[Any], colour: str) -> Iterator[Document]:
    rows = [row for row in bins if isinstance(row, list) and len(row) == 3 and all(map(number, row)) and min(row) > 0]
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


def _latency(record: RunRecord) -> Iterator[Document]:
    yield from _histogram("Reads", listed(record.result, "io.read_histogram"), _BLUE)
    yield from _histogram("Opens", listed(record.result, "io.open_histogram"), _SAND)
    yield from _histogram("Steps", listed(record.result, "train.step_histogram"), _GREEN)


def _ranks(record: RunRecord) -> Iterator[Document]:
    ranks = listed(record.result, "per_rank")
    if len(ranks) < 2:
        return

    def bars(name: str, key: str, colour: str, scale: float = 1) -> Document:
        return _bars(name, list(range(len(ranks))), _scaled([dig(rank, key) for rank in ranks], scale), colour)

    axis = _integer_axis("Rank", len(ranks))
    yield from _chart("Time (s)", [bars(name, *rest) for name, rest in _OF_A_STEP.items()], axis)
    yield from _chart("Read (MiB)", [bars("Read", "bytes_read", _BLUE, _MIB)], axis)
    yield from _chart("CPU time (s)", [bars("CPU time", "cpu_seconds", _GREY)], axis)


def _checkpoints(record: RunRecord) -> Iterator[Document]:
    writes = "Writes (MiB/s), not durable" if record.labels.get(DURABLE) is False else "Writes (MiB/s)"
    for title, key, colour in ((writes, "writes", _BLUE), ("Restores (MiB/s)", "reads", _GREEN)):
        rates = _scaled([dig(entry, "bytes_per_second") for entry in listed(record.result, f"checkpoint.{key}")], _MIB)
        bars = _bars(title, list(range(1, len(rates) + 1)), rates, colour)
        yield from _chart(title, [bars], _integer_axis("Checkpoint", len(rates)))


def _series(hosts: list[Document], key: str, name: str, scale: float, colour: str) -> list[Document]:
    """Several hosts or GPUs give their mean and their highest, at the times of the longest series."""
    found = []
    for host in hosts:
        for source in (host, *listed(host, "gpus")):
            pairs = zip(listed(host, "seconds"), listed(source, key), strict=False)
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


def _monitor(record: RunRecord) -> Iterator[Document]:
    hosts = listed(record.result, "monitor")
    for title, scale, names in _MONITOR:
        each = zip(names.items(), (_BLUE, _ORANGE, _GREEN), strict=False)
        traces = [trace for (key, name), colour in each for trace in _series(hosts, key, name, scale, colour)]
        yield from _chart(title, traces, "Seconds of the whole run", yaxis=_AT_LEAST_ONE)


def of_run(record: RunRecord) -> dict[str, list[Document]]:
    """Return the charts of each section of the page."""
    sections = (_time, _over_time, _latency, _ranks, _checkpoints, _monitor)
    return {section.__name__[1:]: list(section(record)) for section in sections}
