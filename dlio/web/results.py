"""The list of the folder's results.

A report checks and flattens every field of a result, which takes 4 s for a thousand. A row needs a dozen fields, so
they are taken straight from the JSON, and kept for as long as the file stays the same.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import cast

from dlio.compat.records import RECORD_TRANSLATOR
from dlio.documents import Json
from dlio.errors import DlioError
from dlio.redaction import redact
from dlio.report.commands import changed_keys
from dlio.report.discovery import read_records
from dlio.report.formatting import FIGURES, spell
from dlio.report.key_types import size_meant, size_suffix
from dlio.report.record import THROUGHPUT, Value, dig, flatten, number
from dlio.report.results import default_keys
from dlio.report.search_answers import answer_of
from dlio.report.searches import from_search
from dlio.report.sweep_files import PlannedRuns, read_plan
from dlio.results.loading import is_result, read_json
from dlio.units import exact_bytes, plural
from dlio.web.folder import OUTCOME_NAME, is_inside, name_in, walk

_HEAD_BYTES = 4096
_LARGEST_FOREIGN_BYTES = 8 << 20
_FOREIGN_SUFFIXES = (".json", ".log", ".csv")
_ACTIVITIES = {"kv_cache": "KV cache", "model_load": "model loading", "replay": "replay", "checkpoint": "checkpoints"}


def _searchable_keys(workload: Json) -> Iterator[str]:
    for key, value in changed_keys(workload, default_keys()):
        section = key.rpartition(".")[0]
        if section != "output" and not section.endswith("_options"):  # An object store's options hold its keys.
            yield f"{key}={spell(value)}"


def _subject(workload: Json) -> str:
    workflow = workload.get("workflow") or {}
    activities = [title for switch, title in _ACTIVITIES.items() if workflow.get(switch)]
    data = [dig(workload, "dataset.format")] if workflow.get("train") else []
    return ", ".join(map(str, filter(None, [dig(workload, "model.name"), *data, *activities]))) or "a loader"


def _scale(document: Json) -> list[str]:
    counts = [(number(document.get(f"{noun}s")), noun) for noun in ("rank", "host")]
    gpus = [gpu["name"] for host in document.get("system") or () for gpu in host.get("gpus") or ()]
    device = str(dig(document, "workload.model.device"))
    return [plural(int(count), noun) for count, noun in counts if count and count > 1] + gpus[: "cuda" in device]


def _common(document: Json, workload: Json) -> Json:
    return {
        "status": document.get("status", "ok"),
        "started": document["started"],
        "text": document.get("error"),
        "labels": dig(workload, "output.labels") or {},
        "keys": " ".join(_searchable_keys(workload)),
    }


def _run_row(document: Json) -> Json:
    workload = document["workload"] or {}
    figures = {key: value for key in FIGURES if (value := number(dig(document, key))) is not None}
    accelerators = [plural(document["accelerators"], "accelerator")] if figures.get(THROUGHPUT) else []
    bound = dig(document, "verdict.bound")
    return _common(document, workload) | {
        "kind": "run",
        "about": " · ".join([_subject(workload), *accelerators, *_scale(document)]),
        "figures": figures,
        "bound": bound if accelerators or bound != "compute" else None,
        "text": document.get("error") or dig(document, "verdict.text"),
    }


def _capacity_row(path: Path, document: Json) -> Json:
    shown = answer_of(from_search(path, document))
    return _common(document, document["workload"]) | {
        "kind": "capacity",
        "about": " · ".join([_subject(document["workload"]), *_scale(document)]),
        "outcome": shown["answer"],
        "mood": shown["mood"],
        "bound_text": shown["bound"],
        "caution": shown["caution"],
        "text": document.get("error") or document["text"],
    }


def _mix_row(document: Json) -> Json:
    tenants = document["tenants"]
    slowdowns = {one["name"]: one["slowdown_percent"] for one in tenants if one["slowdown_percent"] is not None}
    each = ", ".join(f"{name} {percent:.1f}%" for name, percent in slowdowns.items())
    return _common(document, dig(tenants[0], "alone.workload") or {}) | {
        "kind": "mix",
        "about": " + ".join(tenant["name"] for tenant in tenants),
        "outcome": f"Up to {max(0, *slowdowns.values()):.0f}% slower" if slowdowns else None,
        "text": document.get("error") or (f"The slowdown of each, beside the others: {each}." if each else None),
    }


def _own_row(path: Path) -> Json:
    document = cast(Json, read_json(path))
    if is_result(document):
        return _run_row(document)
    return _mix_row(document) if "tenants" in document else _capacity_row(path, document)


def _modified(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds")


def _size_or_text(key: str, value: Value) -> str:
    """Write a size in one way, however the sweep's file spelled it."""
    size = size_meant(value) if size_suffix(key) == "" else None
    return spell(value) if size is None else exact_bytes(size)


def _sweep_run_row(path: Path, variables: list[str]) -> Json:
    run = cast(Json, read_json(path))
    result = path.with_name("result.json")
    row = (
        _own_row(result)
        if result.is_file() and not result.is_symlink()
        else {"kind": "run", "started": _modified(path)}
    )
    parameters = flatten(run["parameters"])
    varied = " ".join(f"{name}={_size_or_text(name, parameters[name])}" for name in variables if name in parameters)
    repeat = f"repeat {run['repeat']}" if run.get("repeat", 1) > 1 else None
    about = " · ".join(filter(None, [varied, repeat, run["parameters"].get("sweep.host"), row.get("about")]))
    return row | {"status": run["status"], "text": run.get("message") or row.get("text"), "about": about}


def _sweep_row(plan: PlannedRuns, finished: list[Json]) -> Json:
    outcome = plural(len(plan.runs), "run")
    if len(finished) < len(plan.runs):
        outcome = f"{len(finished):,} of {outcome}"
    if failed := sum(row["status"] == "failed" for row in finished):
        outcome += f", {failed:,} failed"
    labels = [set(row["labels"].items()) for row in finished if "labels" in row]
    return {
        "kind": "sweep",
        "status": "ok",
        "started": max(row.get("started", "") for row in finished),
        "about": ", ".join(plan.variables),
        "outcome": outcome,
        "mood": "bad" if failed == len(finished) else "poor" if failed else "info",
        "labels": dict(sorted(set.intersection(*labels))) if labels else {},
    }


def _repeats_a_result(path: Path) -> bool:
    """dlio writes DLIO's summary beside each of its own results."""
    return path.name.startswith("summary.") and path.with_name(path.name.replace("summary", "result", 1)).exists()


def _foreign_row(path: Path) -> Json | None:
    """Return the row of another tool's file, or of a result of dlio's that has been given another name."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if path.suffix == ".json" and b'"started"' in head and b'"schema"' in head:
        return _own_row(path)
    might_be = b'"num_accelerators"' in head if path.suffix == ".json" else path.suffix == ".log" or b"Status;" in head
    if not might_be or path.stat().st_size > _LARGEST_FOREIGN_BYTES:
        return None
    try:
        first, *others = read_records([path], RECORD_TRANSLATOR)[0]
    except (DlioError, ValueError):
        return None
    return {
        "kind": "other",
        "status": "ok" if others else first.status,
        "started": _modified(path),
        "about": f"{plural(1 + len(others), 'run')} of {spell(first.settings.get('tool'))}",
        "figures": {} if others else {key: first.figures[key] for key in FIGURES if key in first.figures},
    }


class ResultList:
    """Lists results. It keeps nothing but the rows of the files that it has read."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._rows: dict[Path, tuple[object, Json | None]] = {}

    def _row(self, path: Path, read: Callable[[Path], Json | None], shown: Path | None = None) -> list[Json]:
        """Return the file's row, if it has one. A sweep's run is `shown` as its folder."""
        stamp = []
        with suppress(OSError):
            for file in (path, shown / "result.json") if shown else (path,):
                status = file.stat()
                stamp.append((status.st_ino, status.st_size, status.st_ctime_ns))
        if path not in self._rows or self._rows[path][0] != stamp:
            try:
                row = read(path)
            except (DlioError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                damaged = {"kind": "run", "status": "damaged", "text": "This file cannot be read as a result."}
                row = damaged if stamp and read is not _foreign_row else None
            self._rows[path] = stamp, row and redact(row | {"path": name_in(self._root, shown or path)})
        row = self._rows[path][1]
        return [row] if row else []

    def _sweep_rows(self, folder: Path) -> list[Json] | None:
        """Return a row for a sweep, and one for each run of its last plan. Return None if the folder is no sweep's."""
        try:
            plan = read_plan(folder)
        except DlioError:
            return None
        if not plan:
            return None
        read = partial(_sweep_run_row, variables=plan.variables)
        finished = []
        cut_short = []
        for run in (folder / "runs" / name for name in plan.runs if name.isprintable()):
            if not is_inside(self._root, run / "run.json"):
                continue
            rows = self._row(run / "run.json", read, run)
            finished += rows
            if not rows and not (run / "result.json").is_symlink():
                cut_short += self._row(run / "result.json", _own_row)
        own = [redact(_sweep_row(plan, finished) | {"path": name_in(self._root, folder)})] if finished else []
        return [*own, *finished, *cut_short]

    def below(self, top: Path, warnings: list[str]) -> list[Json]:
        """Return the rows, the newest first."""
        rows = []
        for folder, folders, files in walk(top, warnings):
            if "sweep.json" in files and (of_sweep := self._sweep_rows(folder)) is not None:
                rows += of_sweep
                folders[:] = [name for name in folders if name not in ("runs", "earlier", "hosts")]
                continue
            for name in files:
                if OUTCOME_NAME.fullmatch(name):
                    rows += self._row(folder / name, _own_row)
                elif name.endswith(_FOREIGN_SUFFIXES) and not _repeats_a_result(folder / name):
                    rows += self._row(folder / name, _foreign_row)
        return sorted(rows, key=lambda row: str(row.get("started", "")), reverse=True)
