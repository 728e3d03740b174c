"""What the page of many runs holds. Its script sorts, filters and draws; which runs are alike is decided here."""

import os
from collections import Counter
from collections.abc import Collection, Sequence

from dlio.documents import Json
from dlio.report.differing_keys import DifferingKeys
from dlio.report.formatting import FIGURES, durability, spell, title
from dlio.report.record import RunRecord
from dlio.report.tables import list_keys
from dlio.units import named, plural


def many_runs(records: Sequence[RunRecord], ignored: Collection[str]) -> Json:
    """Return the variables of the template `runs.html`."""
    shown, figures = list_keys(records, ignored)
    factors = DifferingKeys([record for record in records if record.status == "ok"], ignored)
    axes = []
    for key in (key for key in shown if key in factors.differing):
        rest = factors.separating_keys([key])
        axes.append({"key": key, "by": rest, "also": named(factors.confounding_keys(rest, key))})
    unlike = factors.separating_keys([])
    outcome_keys = [key for key in ("verdict.bound", "error") if any(key in record.labels for record in records)]
    statuses = Counter(record.status for record in records)
    if set(statuses) != {"ok"}:
        outcome_keys.insert(0, "status")
    hidden = [key for key in factors.differing if key not in (*shown, "path")]
    keys = dict.fromkeys([*shown, *hidden, *outcome_keys, "status"])
    folder = os.path.commonprefix([record.path for record in records]).rpartition("/")[0]  # noqa: RUF071
    data = {
        "runs": [
            {key: record.flat.get(key) for key in keys}
            | {key: FIGURES[key].of(record) for key in figures}
            | {"path": record.path.removeprefix(f"{folder}/") if folder else record.path}
            for record in records
        ],
        "titles": {key: title(key) + durability(key, records) for key in (*keys, *figures, "path")},
        "columns": [*shown, *hidden, *figures, *outcome_keys, "path"],
        "more": hidden,
        "filters": [*shown, *(key for key in outcome_keys if key != "error")],
        "figures": [{"key": key, "sign": -1 if FIGURES[key].lower_is_better else 1} for key in figures],
        "axes": axes,
        "unlike": unlike,
    }
    first, *others = (record.system | record.settings for record in factors.records or records)
    common = [(key, spell(value)) for key, value in first.items() if all(other.get(key) == value for other in others)]
    endings = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
    measured_warnings = Counter(text for record in records for text in record.measured_warnings)
    return {
        "title": plural(len(records), "run"),
        "subtitle": f"{endings} · {folder}" if folder else endings,
        "data": data,
        "common": sorted(common),
        "run_warnings": [(text, plural(count, "run")) for text, count in measured_warnings.most_common()],
    }
