"""What the page of many runs holds. Its script sorts, filters and draws; which runs are alike is decided here."""

import os
from collections import Counter
from collections.abc import Collection, Sequence

from dlio.documents import Json
from dlio.report.amounts import distinct_settings, setting
from dlio.report.checkpoint_tables import checkpoint_tables
from dlio.report.differing_keys import DifferingKeys
from dlio.report.formatting import FIGURES, depends_on_durability, printable, title
from dlio.report.key_types import has_size_unit, size_meant
from dlio.report.record import DURABLE, LABELS, RunRecord, Value, flatten, number
from dlio.report.results import default_keys
from dlio.report.tables import list_keys, value_order
from dlio.units import named, plural

_WORKLOAD_KEYS = ("model.name", "mix.tenant")  # These say what was run. They are no choice that could be made better.
_STAGE_AND_NEIGHBOURS = ("mix.stage", "mix.neighbours")  # The second is what the first means.


def _magnitude(key: str, value: Value) -> float | None:
    """Return a setting as a number, if it is one or is a sweep's own size."""
    is_size = has_size_unit(value) and not key.startswith(LABELS)
    return size_meant(value) if is_size else number(value)


def _settings(columns: dict[str, list[Value]]) -> tuple[dict[str, list[str]], Json]:
    """Return each setting's text in each run, and for the script the order of those texts and their numbers."""
    texts = {}
    order = {}
    numbers = {}
    for key, column in columns.items():
        written = distinct_settings(key, dict.fromkeys(column))
        magnitudes = {value: size for value in written if (size := _magnitude(key, value)) is not None}
        ranks = {value: (value is not None, value_order(magnitudes.get(value, value))) for value in written}
        texts[key] = [written[value] for value in column]
        order[key] = list(dict.fromkeys(written[value] for value in sorted(ranks, key=ranks.__getitem__)))
        if magnitudes:
            numbers[key] = {written[value]: size for value, size in magnitudes.items()}
    return texts, {"order": order, "numbers": numbers}


def _figure(key: str) -> Json:
    figure = FIGURES[key]
    sign = -1 if figure.lower_is_better else 1
    return {"key": key, "sign": sign, "unit": figure.unit, "needsDurability": depends_on_durability(key)}


def _axes(factors: DifferingKeys, keys: Sequence[str]) -> list[Json]:
    axes = []
    for key in (key for key in keys if key in factors.differing):
        rest = factors.separating_keys([key])
        also = [other for other in factors.confounding_keys(rest, key) if (key, other) != _STAGE_AND_NEIGHBOURS]
        axes.append({"key": key, "by": rest, "also": named(also)})
    return axes


def _common(records: Sequence[RunRecord]) -> list[tuple[str, str]]:
    first, *others = (record.system | record.settings for record in records)
    defaults = flatten(default_keys()) if all(record.result for record in records) else {}
    return [
        (key, setting(key, value))
        for key, value in first.items()
        if value != defaults.get(key) and all(other.get(key) == value for other in others)
    ]


def warnings_of(record: RunRecord) -> list[str]:
    """Return the run's own warnings, and those about reading it."""
    return list(dict.fromkeys([*record.measured_warnings, *map(printable, record.warnings)]))


def many_runs(records: Sequence[RunRecord], ignored: Collection[str], *, each_checkpoint: bool = True) -> Json:
    """Return the variables of the template `runs.html`."""
    shown, figures = list_keys(records, ignored)
    factors = DifferingKeys([record for record in records if record.status == "ok"], ignored)
    outcome_keys = [key for key in ("verdict.bound", "error") if any(key in record.labels for record in records)]
    statuses = Counter(record.status for record in records)
    if set(statuses) != {"ok"}:
        outcome_keys.insert(0, "status")
    hidden = [key for key in factors.differing if key not in (*shown, "path")]
    folder = os.path.commonprefix([record.path for record in records]).rpartition("/")[0]  # noqa: RUF071
    columns = {key: [record.flat.get(key) for record in records] for key in (*shown, *hidden, *outcome_keys, "status")}
    columns["path"] = [record.path.removeprefix(f"{folder}/") if folder else record.path for record in records]
    texts, orders = _settings(columns)
    warnings: dict[str, int] = {}  # Each text is stored once, and a run has its place.
    runs = [
        {
            "values": {key: texts[key][place] for key in texts} | {key: FIGURES[key].of(record) for key in figures},
            "durable": record.labels.get(DURABLE),
            "warnings": [warnings.setdefault(text, len(warnings)) for text in warnings_of(record)],
            "tenant": record.settings.get("mix.tenant"),
            "slowdowns": record.slowdowns,
            "checkpoints": checkpoint_tables(record.result) if each_checkpoint else [],
        }
        for place, record in enumerate(records)
    ]
    data = {
        **orders,
        "runs": runs,
        "warnings": list(warnings),
        "titles": {key: title(key) for key in (*columns, *figures)},
        "columns": [*shown, *hidden, *figures, *outcome_keys, "path"],
        "settings": [*shown, *hidden],
        "more": hidden,
        "filters": [*shown, *(key for key in outcome_keys if key != "error")],
        "figures": list(map(_figure, figures)),
        "axes": _axes(factors, shown),
        "unlike": factors.separating_keys([]),
        "workloadKeys": _WORKLOAD_KEYS,
        "common": _common(factors.records or records),
        "anyEndedWell": bool(factors.records),
    }
    endings = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    return {
        "title": plural(len(records), "run"),
        "subtitle": f"{endings} · {folder}" if folder else endings,
        "data": data,
    }
