"""How keys and values are shown to people."""

from collections.abc import Iterable
from contextlib import suppress

from dlio.report.figure import Figure
from dlio.report.key_types import has_size_unit, size_meant
from dlio.report.record import DURABLE, LABELS, THROUGHPUT, RunRecord, Value, number
from dlio.report.views import VIEWS
from dlio.units import parse_bytes

_MIB = 2**-20
_DEPEND_ON_DURABILITY = (
    "checkpoint.write",
    "checkpoint.fsync",
    "checkpoint.blocked",
    "train.goodput",
    "train.checkpoint",
)
# Lists of runs show those of these that were measured.
FIGURES = {
    figure.key: figure
    for figure in (
        Figure(THROUGHPUT, "Throughput", "samples/s"),
        Figure("batch_seconds", "Batch time", "ms", 1e3, lower_is_better=True),
        Figure("model.dli.latency_seconds", "Latency", "ms", 1e3, lower_is_better=True),
        Figure("train.au_percent", "AU", "%"),
        Figure("train.sustained_au_percent", "Sustained AU", "%"),
        Figure("train.goodput_percent", "Goodput", "%"),
        Figure("io.bytes_per_second", "Read", "MiB/s", _MIB),
        Figure("io.read_seconds.p99", "Read p99", "ms", 1e3, lower_is_better=True),
        Figure("io.cached_percent", "Cached", "%", 1, lower_is_better=True),
        Figure("checkpoint.write_bytes_per_second", "Checkpoints", "MiB/s", _MIB),
        Figure("checkpoint.read_bytes_per_second", "Restores", "MiB/s", _MIB),
        *(figure for view in VIEWS for figure in view.figures),
        Figure("mix.slowdown_percent", "Slowdown", "%", lower_is_better=True),
        Figure("mix.p99_slowdown_percent", "p99 slowdown", "%", lower_is_better=True),
    )
}
# The headings of settings. Where several keys tell the same runs apart, a table shows the first of these.
TITLES = {
    "mix.tenant": "Tenant",
    "mix.stage": "Stage",
    "model.name": "Model",
    "tool": "Tool",
    "system.gpus.name": "GPU",
    "system.cpu.model": "CPU",
    "framework": "Framework",
    "device_type": "Device",
    "model.precision": "Precision",
    "train.phase": "Phase",
    "dataset.format": "Format",
    "storage.engine": "Engine",
    "accelerators": "Accelerators",
    "reader.batch_size": "Batch",
    "reader.read_threads": "Read threads",
}
_OTHER_TITLES = {
    "effective_batch": "Effective batch",
    "dli.mode": "Mode",
    "ranks": "Ranks",
    "host": "Host",
    DURABLE: "Durable",
    "verdict.bound": "Bound",
    "sweep.repeat": "Repeat",
    "status": "Status",
    "error": "Error",
    "path": "Path",
}


def title(key: str) -> str:
    if key.startswith(LABELS):
        return key.removeprefix(LABELS)
    return FIGURES[key].heading if key in FIGURES else TITLES.get(key) or _OTHER_TITLES.get(key, key)


def depends_on_durability(key: str) -> bool:
    """Return whether a figure looks better if the checkpoints do not wait for the storage."""
    return key.startswith(_DEPEND_ON_DURABILITY)


def durability(key: str, records: Iterable[RunRecord]) -> str:
    """Return what must follow a figure's name, if it comes from checkpoints that did not wait for the storage."""
    marks = {record.labels.get(DURABLE) for record in records if key in record.figures}
    if not depends_on_durability(key) or False not in marks:
        return ""
    return ", partly not durable" if True in marks else ", not durable"


def figure_of(key: str) -> Figure:
    return FIGURES.get(key, Figure(key, key))


def printable(text: str) -> str:
    """Spell out whatever would move a terminal's cursor, hide text or turn it round."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def spell(value: Value) -> str:
    """Write a setting as it would be typed."""
    if value is None:
        return "-"
    return str(value).lower() if isinstance(value, bool) else str(value)


def matches(text: str, value: Value) -> bool:
    """Return whether someone who types `text` means `value`, as `1e-3` does 0.001, and `1MiB` 1048576."""
    for read in (float, parse_bytes) if number(value) is not None else ():
        with suppress(ValueError):
            return read(text) == value
    if has_size_unit(value):
        return size_meant(text) == size_meant(value)
    return text.casefold() == spell(value).casefold()


def digits(value: float | None) -> str:
    """Write a figure with two decimals, or with more where those would hide it."""
    if value is None:
        return "-"
    return f"{value:.2f}" if abs(value) >= 0.1 or not value else f"{value:.3g}"
