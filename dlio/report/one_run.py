"""What the page of one run says. `charts.py` has what it draws."""

from collections.abc import Callable, Mapping

from dlio.documents import Json
from dlio.report import charts
from dlio.report.amounts import amount, amounts, setting
from dlio.report.checkpoint_tables import checkpoint_tables
from dlio.report.commands import repeat_of_run
from dlio.report.formatting import durability, spell
from dlio.report.record import THROUGHPUT, RunRecord, flatten, number
from dlio.report.results import default_keys
from dlio.report.views import VIEWS, parts_of
from dlio.results.checkpoints import describe_place
from dlio.results.models.run import RunResult
from dlio.units import format_rate, format_seconds, plural

_HEADLINES = {
    "compute": "The accelerators were kept busy",
    "storage": "Bound by the storage",
    "checkpoint": "Bound by checkpoints",
    "client": "Bound by the client",
    "sync": "Bound by waiting for other ranks",
}


_TILES: dict[str, tuple[str, Callable[[float], str]]] = {
    "train.au_percent": ("Utilisation (AU)", "{:.1f}%".format),
    "train.sustained_au_percent": ("Sustained AU", "{:.1f}%".format),
    "train.goodput_percent": ("Goodput", "{:.1f}%".format),
    THROUGHPUT: ("Samples a second", "{:,.1f}".format),
    "io.bytes_per_second": ("Read", format_rate),
    "batch_seconds": ("Batch time", format_seconds),
    "io.cached_percent": ("From memory", "{:.0f}%".format),
    "train.seconds": ("Training time", format_seconds),
    "checkpoint.write_bytes_per_second": ("Checkpoints", format_rate),
    "checkpoint.read_bytes_per_second": ("Restores", format_rate),
    **{key: tile for view in VIEWS for key, tile in view.tiles.items()},
}
_NAMING_KEYS = ("model.name", "dataset.format", "job.program")
_LATENCIES = {
    "A read": "io.read_seconds",
    "An open": "io.open_seconds",
    "A step": "train.step_seconds",
    "A batch in the model": "model.latency_seconds",
}
_CHECKPOINT_LATENCIES = {
    "A write request": "checkpoint.write_request_seconds",
    "A file's fsync": "checkpoint.fsync_seconds",
    "A read request": "checkpoint.read_request_seconds",
}
_RANK_COLUMNS = {
    "Rank": "rank",
    "Host": "host",
    "Samples": "samples",
    "Read": "bytes_read",
    "Computing": "compute_seconds",
    "Ending late": "late_seconds",
    "Waiting for data": "stall_seconds",
    "Waiting for ranks": "sync_seconds",
    "CPU time": "cpu_seconds",
    "Peak memory": "peak_rss_bytes",
}


def verdict_of(record: RunRecord) -> Json:
    bound = record.labels.get("verdict.bound")
    text = record.labels.get("verdict.text")
    if record.status == "interrupted" and record.labels.get("error") in (None, "interrupted"):
        text = "The figures are of what it had measured by then." if record.figures else "It had measured nothing yet."
        return {"mood": "poor", "headline": "This run was stopped early", "text": text}
    if record.status != "ok":
        text = record.labels.get("error") or "It left no reason."
        return {"mood": "bad", "headline": f"This run did not end well: {record.status}", "text": text}
    if THROUGHPUT not in record.figures:
        for view, part in parts_of(record.result):
            mood, headline = view.headline(part)
            return {"mood": mood, "headline": headline, "text": text or ""}
    if str(bound) in _HEADLINES:
        return {
            "mood": "good" if bound == "compute" else "poor",
            "headline": _HEADLINES[str(bound)],
            "text": text or "",
        }
    why = "It took no steps to judge." if record.result else "This file does not say what bound it."
    return {"mood": "plain", "headline": "The run ended well", "text": text or why}


def _heading(record: RunRecord) -> Json:
    settings = record.settings
    titles = (view.title for view, _ in parts_of(record.result))
    name = spell(next(filter(None, [*map(settings.get, _NAMING_KEYS), *titles]), "A run"))
    counts = ((number(settings.get(f"{noun}s")), noun) for noun in ("accelerator", "rank", "host"))
    if THROUGHPUT not in record.figures and any(parts_of(record.result)):
        next(counts)  # Only training stands for accelerators.
    first, *others = [plural(int(count), noun) for count, noun in counts if count] or [""]
    details = filter(None, [*others, record.labels.get("started"), record.path])
    return {"title": f"{name} on {first}" if first else name, "subtitle": " · ".join(map(spell, details))}


def _latency_rows(record: RunRecord, keys: Mapping[str, str]) -> list[list[str]]:
    """Return a row of a table for each of the times that the run measured."""
    return [
        [
            name + durability(f"{key}.p50", [record]),
            *(amount(key, record.figures.get(f"{key}.{part}")) for part in ("mean", "p50", "p99", "max")),
        ]
        for name, key in keys.items()
        if f"{key}.p50" in record.figures
    ]


def one_run(record: RunRecord) -> Json:
    """Return the variables of the template `run.html`."""
    figures = record.figures
    result = record.result if isinstance(record.result, RunResult) else None
    defaults = flatten(default_keys()) if result else {}
    workload = flatten(result and result.workload) | record.settings
    ranks = charts.training_ranks(result)
    checkpoints = result.checkpoint if result else None
    return {
        **_heading(record),
        "verdict": verdict_of(record),
        "run_warnings": record.measured_warnings,
        "tiles": [
            (name + durability(key, [record]), write(figures[key]))
            for key, (name, write) in _TILES.items()
            if key in figures
        ],
        "data": charts.of_run(record),
        "latencies": _latency_rows(record, _LATENCIES),
        "rank_columns": list(_RANK_COLUMNS),
        "ranks": [[amount(key, getattr(rank, key)) for key in _RANK_COLUMNS.values()] for rank in ranks],
        "straggler": dict(amounts(flatten(result and result.straggler))),
        "changed": [(key, setting(key, value)) for key, value in workload.items() if defaults.get(key) != value],
        "defaults": [(key, setting(key, value)) for key, value in workload.items() if defaults.get(key) == value],
        "system": amounts(record.system, "system."),
        "figures": [(key + durability(key, [record]), text) for key, text in amounts(figures)],
        "parts": [(view.name, view.title, _latency_rows(record, view.latencies)) for view, _ in parts_of(result)],
        "checkpoint_latencies": _latency_rows(record, _CHECKPOINT_LATENCIES),
        "each_checkpoint": checkpoint_tables(result),
        "repeat": repeat_of_run(record),
        "checkpoint_place": describe_place(checkpoints) if checkpoints and checkpoints.folder else "",
    }
