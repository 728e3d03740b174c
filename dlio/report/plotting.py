"""The pieces of a chart, as Plotly's JSON. No label may hold users' text, which Plotly would read as markup."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlio.documents import Json
from dlio.report.record import dig, number
from dlio.results.models.steps import HistogramBins
from dlio.units import format_seconds

GREEN = "#2a9d78"
ORANGE = "#e0702b"
SAND = "#f0b779"
PURPLE = "#8a63c9"
BLUE = "#2f6fd0"
GREY = "#aab2bd"
MIB = 2**-20
GIB = 2**-30
_MOST_BARS = 64  # beyond this, one area is drawn in place of a shape for each rank
_MOST_DECADES_NAMED = 5  # More labels would not fit a small chart.
AT_LEAST_ONE = {"autorangeoptions": {"include": [1]}}  # so that a flicker does not fill a chart


def scaled(values: Sequence[Any], scale: float = 1) -> list[float | None]:
    return [None if number(value) is None else float(f"{value * scale:.6g}") for value in values]


def chart(title: str, traces: list[Json], x: str | Json, **layout: Any) -> Iterator[Json]:
    """Yield a chart, unless it would be empty."""
    if traces := [trace for trace in traces if any(value is not None for value in trace["y"])]:
        axis = x if isinstance(x, dict) else {"title": {"text": x}}
        # The page writes the legend. Plotly's own squeezes a small chart when it wraps.
        named = [trace for trace in traces if traces[1:] and dig(trace, "line.dash") != "dot"]
        legend = {trace["name"]: dig(trace, "line.color") or trace["marker"]["color"] for trace in named}
        legend |= {shape["name"]: shape["fillcolor"] for shape in layout.get("shapes", ()) if "name" in shape}
        yield {"title": title, "legend": legend, "data": traces, "layout": {"xaxis": axis} | layout}


def line_trace(name: str, x: Sequence[Any], y: Sequence[Any], colour: str, dash: str = "solid") -> Json:
    mode = "lines" if len(x) > 2 else "lines+markers"
    return {"name": name, "x": x, "y": y, "mode": mode, "line": {"color": colour, "dash": dash}}


def bar_trace(name: str, x: Sequence[Any], y: Sequence[Any], colour: str) -> Json:
    if len(x) <= _MOST_BARS:
        return {"name": name, "x": x, "y": y, "type": "bar", "marker": {"color": colour}}
    line = {"color": colour, "width": 0.5, "shape": "hvh"}
    return {"name": name, "x": x, "y": y, "stackgroup": "all", "fillcolor": colour, "line": line}


def integer_axis(title: str, count: int) -> Json:
    """Return an axis whose ticks are whole numbers."""
    return {"title": {"text": title}} | ({"dtick": 1} if count < 12 else {})


def share_bars(title: str, parts: list[tuple[str, float, str]]) -> Iterator[Json]:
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
    yield from chart(title, [bars], axis, yaxis=names, hovermode=False, barmode="group", **size)


def histogram_chart(title: str, bins: HistogramBins | None, colour: str) -> Iterator[Json]:
    rows = [row for row in bins or () if all(map(number, row)) and min(row) > 0]  # 0 has no logarithm.
    if not rows:
        return
    lows, highs, counts = np.array(rows, float).T
    # Bars on a logarithmic axis have no one width, so the axis is linear and holds the logarithms.
    left = np.log10(lows)
    right = np.log10(highs)
    bars = {
        "type": "bar",
        "x": scaled(((left + right) / 2).tolist()),
        "width": scaled((right - left).tolist()),
        "y": scaled((100 * counts / counts.sum()).tolist()),
        "hovertext": [f"{format_seconds(low)} to {format_seconds(high)}: {count:,.0f}" for low, high, count in rows],
        "hoverinfo": "text",
        "marker": {"color": colour, "line": {"color": "white", "width": 0.5}},
    }
    least = left.min() - 0.3
    most = right.max() + 0.3
    steps = (1, 2, 5) if most - least < 1.8 else (1,)
    powers = range(math.floor(least), math.ceil(most), math.ceil((most - least) / _MOST_DECADES_NAMED))
    ticks = [step * 10.0**power for power in powers for step in steps]
    axis = {"tickvals": np.log10(ticks).tolist(), "ticktext": list(map(format_seconds, ticks)), "range": [least, most]}
    yield from chart(title, [bars], axis, yaxis={"ticksuffix": "%"}, hovermode="x", margin={"b": 30})
