"""The pieces of a chart, as Plotly's JSON. No label may hold users' text, which Plotly would read as markup."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dlio.documents import Json
from dlio.report.record import dig, number
from dlio.results.models.steps import HistogramBins
from dlio.units import format_seconds

# The page looks these up in templates/theme.css.
GREEN = "var(--green)"
ORANGE = "var(--orange)"
SAND = "var(--gold)"
PURPLE = "var(--purple)"
BLUE = "var(--blue)"
CYAN = "var(--cyan)"
GREY = "var(--grey)"
MIB = 2**-20
GIB = 2**-30
NAMES_AXIS = {"fixedrange": True}  # for a few bars, each with its name
_MOST_BARS = 64  # beyond this, one area is drawn in place of a shape for each rank
_BINARY_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB")
_UNIT_IN_TITLE = re.compile(r"\((%|[^()]+(?=\)))")
AT_LEAST_ONE = {"autorangeoptions": {"include": [1]}}  # so that a flicker does not fill a chart


def scaled(values: Sequence[Any], scale: float = 1) -> list[float | None]:
    return [None if number(value) is None else float(f"{value * scale:.6g}") for value in values]


def _in_readable_unit(unit: str, traces: list[Json]) -> tuple[str, list[Json]]:
    """Go to another binary unit if the highest value would have over four digits, or be a small fraction."""
    size, slash, per = unit.partition("/")
    if size not in _BINARY_UNITS:
        return unit, traces
    highest = max(value or 0 for trace in traces for value in trace["y"])
    first = place = _BINARY_UNITS.index(size)
    while highest * 1024 ** (first - place) >= 10_000 and place < len(_BINARY_UNITS) - 1:
        place += 1
    while 0 < highest * 1024 ** (first - place) < 1 and place:
        place -= 1
    rescaled = [trace | {"y": scaled(trace["y"], 1024 ** (first - place))} for trace in traces]
    return _BINARY_UNITS[place] + slash + per, rescaled


def _seconds_axis(title: str) -> Json:
    return {"title": {"text": title}, "rangemode": "nonnegative", "unifiedhovertitle": {"text": "At %{x:,.6~r} s"}}


def chart(title: str, traces: list[Json], x: str | Json, unit: str = "", **layout: Any) -> Iterator[Json]:
    """Yield a chart, unless it would be empty.

    `x` is an axis, or the title of one in seconds. The values' `unit` is by default the one in the title's brackets.
    """
    traces = [trace for trace in traces if any(value is not None for value in trace["y"])]
    if not traces:
        return
    if not unit and (stated := _UNIT_IN_TITLE.search(title)):
        unit, traces = _in_readable_unit(stated[1], traces)
        title = title.replace(stated[0], f"({unit}")
    spaced = unit if unit == "%" else f" {unit}"
    pointed = {"hovertemplate": f"%{{y:,.5~r}}{spaced}" + ("" if traces[1:] else "<extra></extra>")}
    axis = x if isinstance(x, dict) else _seconds_axis(x)
    # The page writes the legend. Plotly's own squeezes a small chart when it wraps.
    named = [trace for trace in traces if traces[1:] and dig(trace, "line.dash") != "dot"]
    legend = {trace["name"]: dig(trace, "line.color") or trace["marker"]["color"] for trace in named}
    legend |= {shape["name"]: shape["fillcolor"] for shape in layout.get("shapes", ()) if "name" in shape}
    data = [pointed | trace for trace in traces]
    yield {"title": title, "legend": legend, "data": data, "layout": {"xaxis": axis} | layout}


def line_trace(name: str, x: Sequence[Any], y: Sequence[Any], colour: str, dash: str = "solid") -> Json:
    mode = "lines" if len(x) > 2 else "lines+markers"
    return {"name": name, "x": x, "y": y, "mode": mode, "line": {"color": colour, "dash": dash}}


def bar_trace(name: str, x: Sequence[Any], y: Sequence[Any], colour: str) -> Json:
    if len(x) <= _MOST_BARS:
        return {"name": name, "x": x, "y": y, "type": "bar", "marker": {"color": colour}}
    line = {"color": colour, "width": 0.5, "shape": "hvh"}
    return {"name": name, "x": x, "y": y, "stackgroup": "all", "fillcolor": colour, "line": line}


def integer_axis(title: str) -> Json:
    """Return an axis whose ticks are whole numbers, at any zoom."""
    return {"title": {"text": title}, "meta": "whole", "unifiedhovertitle": {"text": f"{title}: %{{x:,}}"}}


def share_bars(title: str, parts: list[tuple[str, float, str]]) -> Iterator[Json]:
    """Yield a bar for each part, which is a name, its seconds and a colour. The page draws these without Plotly."""
    total = sum(max(seconds, 0) for _, seconds, _ in parts)
    shares = [
        {
            "name": name,
            "text": f"{seconds / total:.1%}, {format_seconds(seconds)}",
            "percent": round(100 * seconds / total, 2),
            "colour": colour,
        }
        for name, seconds, colour in parts
        if seconds > total / 2000
    ]
    if shares:
        yield {"title": title, "legend": {}, "shares": shares}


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
        "customdata": [
            f"{format_seconds(low)} to {format_seconds(high)}:<br>{count:,.0f}" for low, high, count in rows
        ],
        "hovertemplate": "%{customdata}, or %{y:.3~r}%<extra></extra>",
        "marker": {"color": colour, "line": {"color": "var(--card)", "width": 0.5}},
    }
    axis = {
        "meta": "log10 of seconds",
        "range": [left.min() - 0.3, right.max() + 0.3],
        "unifiedhovertitle": {"text": "How many took"},
    }
    yield from chart(title, [bars], axis, "%", yaxis={"ticksuffix": "%"})
