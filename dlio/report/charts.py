"""The charts of one run."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from dlio.documents import Json
from dlio.report.plotting import (
    AT_LEAST_ONE,
    BLUE,
    CYAN,
    GIB,
    GREEN,
    GREY,
    MIB,
    ORANGE,
    PURPLE,
    SAND,
    bar_trace,
    chart,
    histogram_chart,
    integer_axis,
    line_trace,
    scaled,
    share_bars,
)
from dlio.report.record import THROUGHPUT, RunRecord, number
from dlio.report.views import parts_of
from dlio.results.models.checkpoint import Checkpoints, Transfer
from dlio.results.models.run import Rank, RunResult
from dlio.results.models.system import HostMonitor
from dlio.results.models.timeline import Span, Timeline
from dlio.results.time_breakdown import PARTS

_MOST_SPANS = 200
_PART_COLOURS = dict(zip(PARTS, (GREEN, GREY, ORANGE, PURPLE, BLUE), strict=True))
_SPAN_COLOURS = {"evaluation": "var(--blue-tint)", "checkpoint": "var(--purple-tint)"}
# The title and the scale of each chart, and the names of its series.
_MONITOR = (
    ("CPU (% of the host)", 1, {"cpu_percent": "Busy", "iowait_percent": "Waiting for I/O"}),
    (
        "Memory (GiB)",
        GIB,
        {"memory_used_bytes": "Used", "page_cache_bytes": "Page cache", "process_resident_bytes": "Ranks"},
    ),
    ("Disks (MiB/s)", MIB, {"disk_read_bytes_per_second": "Read", "disk_write_bytes_per_second": "Written"}),
    (
        "Network (MiB/s)",
        MIB,
        {"network_receive_bytes_per_second": "Received", "network_send_bytes_per_second": "Sent"},
    ),
    ("GPU use (%)", 1, {"use_percent": "Use"}),
    ("GPU memory (GiB)", GIB, {"memory_bytes": "Used"}),
    ("GPU power (W)", 1, {"power_watts": "Power"}),
)


def _time_shares(record: RunRecord) -> Iterator[Json]:
    def seconds(key: str) -> float:
        return record.figures.get(f"{key}seconds", 0)

    train = {name: record.figures.get(f"train.{name}", 0) for name in PARTS}
    of_steps = [(words.capitalize(), train[name], _PART_COLOURS[name]) for name, words in PARTS.items()]
    yield from share_bars("The steps, as the mean over ranks", of_steps)
    beside_steps = [
        ("Evaluating", seconds("evaluation."), GREEN),
        ("Writing checkpoints", 0 if seconds("train.") else seconds("checkpoint.write_"), BLUE),
        ("Restores", seconds("checkpoint.read_"), CYAN),
    ]
    yield from share_bars("Outside the steps", beside_steps)
    of_readers = [
        ("Reading", seconds("io.reading_"), BLUE),
        ("Opening", seconds("io.opening_"), SAND),
        ("Decoding", seconds("io.decode_"), PURPLE),
        ("Preprocessing", seconds("io.preprocess_"), GREY),
    ]
    yield from share_bars("The readers, summed over threads", of_readers)


def _span_shapes(spans: Sequence[Span]) -> list[Json]:
    """Shade checkpoints and evaluations and mark each epoch's start, unless they would cover the chart."""
    if len(spans) > _MOST_SPANS:
        return []
    shapes = []
    for span in spans:
        start, end = scaled([span.start_seconds, span.end_seconds])
        shape = {"yref": "paper", "y0": 0, "y1": 1, "x0": start, "x1": end, "layer": "below"}
        if colour := _SPAN_COLOURS.get(span.name):
            shapes.append(shape | {"name": span.name.capitalize(), "fillcolor": colour, "line": {"width": 0}})
        elif start and len(spans) <= _MOST_SPANS / 4:
            shapes.append(shape | {"type": "line", "x1": start, "line": {"color": GREY, "width": 1, "dash": "dot"}})
    return shapes


def _by_epoch(record: RunRecord) -> Iterator[Json]:
    epochs = list(range(1, len(record.epochs) + 1))
    for key, title in ((THROUGHPUT, "Throughput (samples/s)"), ("train.au_percent", "Utilisation (%)")):
        bars = bar_trace(title, epochs, [epoch.get(key) for epoch in record.epochs], BLUE)
        yield from chart(f"{title}, by epoch", [bars], integer_axis("Epoch"))


def _over_time(timeline: Timeline, ranks: int) -> Iterator[Json]:
    def line(name: str, values: Sequence[float] | None, colour: str, scale: float = 1) -> Json:
        return line_trace(name, scaled(timeline.seconds), scaled(values or [], scale), colour)

    queue = [line("Mean", timeline.queued_batches, PURPLE)]
    if ranks > 1:
        queue.append(line("Least", timeline.least_queued_batches, ORANGE))
    samples = timeline.samples_per_second if any(timeline.samples_per_second) else None  # A recorded job may show none.
    shapes = _span_shapes(timeline.spans)
    for title, traces in (
        ("Throughput (samples/s)", [line("Samples", samples, GREEN)]),
        ("Read (MiB/s)", [line("Read", timeline.bytes_per_second, BLUE, MIB)]),
        ("Queue (batches)", queue),
    ):
        yield from chart(title, traces, "Seconds of training", shapes=shapes, yaxis=AT_LEAST_ONE)


def _latency(result: RunResult) -> Iterator[Json]:
    if result.io:
        yield from histogram_chart("Reads", result.io.read_histogram, BLUE)
        yield from histogram_chart("Opens", result.io.open_histogram, SAND)
    if result.train:
        yield from histogram_chart("Steps", result.train.step_histogram, GREEN)


def _ranks(ranks: Sequence[Rank]) -> Iterator[Json]:
    if len(ranks) < 2:
        return

    def bars(name: str, values: Sequence[float | None], colour: str, scale: float = 1) -> Json:
        return bar_trace(name, list(range(len(ranks))), scaled(values, scale), colour)

    times = [
        bars("Compute", [rank.compute_seconds for rank in ranks], GREEN),
        bars("Stall", [rank.stall_seconds for rank in ranks], ORANGE),
        bars("Sync", [rank.sync_seconds for rank in ranks], PURPLE),
        bars("Late", [rank.late_seconds for rank in ranks], GREY),
    ]
    axis = integer_axis("Rank")
    yield from chart("Time (s)", times, axis)
    yield from chart("Read (MiB)", [bars("Read", [rank.bytes_read for rank in ranks], BLUE, MIB)], axis)
    yield from chart("CPU time (s)", [bars("CPU time", [rank.cpu_seconds for rank in ranks], GREY)], axis)


def _transfer_rates(title: str, name: str, transfers: Sequence[Transfer], colour: str) -> Iterator[Json]:
    rates = scaled([transfer.bytes_per_second for transfer in transfers], MIB)
    numbers = list(accumulate(transfer.merged for transfer in transfers))  # An entry may stand for several.
    yield from chart(title, [bar_trace(name, numbers, rates, colour)], integer_axis(name))


def _checkpoints(section: Checkpoints) -> Iterator[Json]:
    writes_title = "Writes (MiB/s), not durable" if section.durable is False else "Writes (MiB/s)"
    yield from _transfer_rates(writes_title, "Checkpoint", section.writes, BLUE)
    yield from _transfer_rates("Restores (MiB/s)", "Restore", section.reads, GREEN)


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
    x = scaled(times.tolist())
    mean = scaled(values.mean(0).tolist(), scale)
    most = scaled(values.max(0).tolist(), scale)
    if len(found) == 1:
        return [line_trace(name, x, mean, colour)]
    return [line_trace(name, x, mean, colour), line_trace(f"{name}, highest", x, most, colour, "dot")]


def _monitor(hosts: Sequence[HostMonitor]) -> Iterator[Json]:
    for title, scale, names in _MONITOR:
        traces = []
        for (field, name), colour in zip(names.items(), (BLUE, ORANGE, GREEN), strict=False):
            traces += _monitor_lines(hosts, field, name, scale, colour)
        yield from chart(title, traces, "Seconds of the whole run", yaxis=AT_LEAST_ONE)


def training_ranks(result: RunResult | None) -> Sequence[Rank]:
    """Return the ranks' figures of training. Those of a run that only infers are empty, and are not shown."""
    if not result or not result.per_rank:
        return []
    trained = result.train and result.train.samples
    return result.per_rank if trained or not any(parts_of(result)) else []


def of_run(record: RunRecord) -> dict[str, list[Json]]:
    """Return the charts of each section of the page. Another tool's run has only the first two sections."""
    result = record.result if isinstance(record.result, RunResult) else None
    over_time = _over_time(result.timeline, result.ranks) if result and result.timeline else _by_epoch(record)
    return {
        "time": list(_time_shares(record)),
        "over_time": list(over_time),
        "latency": list(_latency(result)) if result else [],
        "ranks": list(_ranks(training_ranks(result))),
        "checkpoints": list(_checkpoints(result.checkpoint)) if result and result.checkpoint else [],
        **{view.name: list(view.charts(part)) for view, part in parts_of(result)},
        "monitor": list(_monitor(result.monitor)) if result and result.monitor else [],
    }
