"""Records from dlio's `result.json` and `run.json`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dlio.errors import UsageError
from dlio.report.record import Document, RunRecord, Value, dig, flatten, listed, numbers
from dlio.report.translator import RecordTranslator
from dlio.results.models.run import SCHEMA
from dlio.results.time_breakdown import PARTS

_FIGURES = ("train", "io", "checkpoint", "evaluation", "dataset", "index", "collective", "loader")
_MODEL_FIGURES = ("latency_seconds", "dli")
_INCIDENTAL = ("output.", "profiling.logdir", "workflow.debug", "workflow.generate_data", "dataset.keep_files")
# Results of release 0.1.0 lack these fields. They get the whole host's values, so that they match later runs.
_OF_THE_WHOLE_HOST = {
    "system.cpu.usable_threads": "system.cpu.threads",
    "system.installed_memory_bytes": "system.memory_bytes",
}


def split_workload(path: Path, workload: object) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return settings and labels. A run whose workload is not known is a repeat of no other."""
    keys = flatten(workload)
    if not keys.get("workflow.checkpoint"):
        keys.pop("checkpoint.fsync", None)  # it changes nothing then, and releases differ in its default
    labels = {key: keys.pop(key) for key in list(keys) if key.startswith(_INCIDENTAL)}
    return keys or {"path": str(path)}, labels


def _system(result: Document) -> dict[str, Value]:
    """Where hosts differ, a key has the value of each kind."""
    kinds = []
    for kind in listed(result, "system"):
        gpus = listed(kind, "gpus")
        links = listed(kind, "network")
        lists = {
            "hosts": None,
            "gpus": {"count": len(gpus) or None}
            | {name: _distinct(dig(gpu, name) for gpu in gpus) for name in ("name", "driver", "power_limit_watts")},
            "network": {name: _distinct(dig(link, name) for link in links) for name in ("bits_per_second", "mtu")},
        }
        kinds.append(flatten(isinstance(kind, dict) and kind | lists, "system."))
    for kind in kinds:
        for newer, older in _OF_THE_WHOLE_HOST.items():
            if older in kind:
                kind.setdefault(newer, kind[older])
    keys = dict.fromkeys(key for kind in kinds for key in kind)
    return {key: _distinct(kind.get(key) for kind in kinds) for key in keys}


def _distinct(values: Iterable[Value]) -> Value:
    known = [value for value in dict.fromkeys(values) if value is not None]
    return " / ".join(map(str, known)) if known[1:] else next(iter(known), None)


def _completed_breakdown(figures: dict[str, float]) -> dict[str, float]:
    """Return the parts of the wall time that results of release 0.1.0 lack, from what they have."""
    if "train.seconds" not in figures or "train.late_seconds" in figures:
        return {}
    counted = sum(figures.get(f"train.{name}", 0) for name in PARTS)
    return {
        "train.late_seconds": max(0, figures["train.seconds"] - counted),
        "train.checkpoint_seconds": figures.get("checkpoint.blocked_seconds", 0),
    }


def _of_checkpoints(result: Document) -> dict[str, Value]:
    """Return where the checkpoints are and whether they are durable. Results of release 0.1.0 say so elsewhere."""
    if not dig(result, "checkpoint.count") and not dig(result, "checkpoint.read_count"):
        return {}
    file_system = dig(next(iter(listed(result, "system")), None), "checkpoints.file_system")
    synced = file_system == "s3" or dig(result, "workload.checkpoint.fsync")
    found = {
        "folder": dig(result, "workload.checkpoint.checkpoint_folder"),
        "file_system": file_system,
        "durable": synced if dig(result, "checkpoint.count") else None,
    }
    return flatten({name: result["checkpoint"].get(name, value) for name, value in found.items()}, "checkpoint.")


def from_result(path: Path, result: Document) -> RunRecord:
    if result["schema"] != SCHEMA:
        raise UsageError(f"{path} has schema {result['schema']!r}, and this dlio reads {SCHEMA}. Upgrade dlio.")
    settings, labels = split_workload(path, result["workload"])
    first = next(iter(listed(result, "per_rank")), None)
    counts = {name: result.get(name) for name in ("accelerators", "ranks", "hosts")}
    settings |= flatten(counts | {"tool": "dlio", "host": dig(first, "host")})
    device = str(dig(result, "model.device") or settings.get("model.device")).lower().partition(":")[0]
    labels["device_type"] = device.replace("cuda", "gpu") if settings.get("train.compute") == "model" else "emulated"
    labels |= flatten({name: result.get(name) for name in ("started", "error", "verdict")})
    figures = numbers({name: result.get(name) for name in _FIGURES})
    figures |= numbers({name: dig(result, f"model.{name}") for name in _MODEL_FIGURES}, "model.")
    figures |= _completed_breakdown(figures)
    labels |= _of_checkpoints(result)
    epochs = [numbers(epoch, "train.") for epoch in listed(result, "train.epochs")]
    system = _system(result)
    return RunRecord(str(path), str(result.get("status")), settings, figures, labels, epochs, system, result=result)


def from_sweep(
    folder: Path, run: Document, ran: RunRecord | None, variables: list[str], translator: RecordTranslator
) -> RunRecord:
    """Return the record of a sweep's run. `run` is its `run.json`, and `ran` the record of the result beside that."""
    settings, labels = translator.split_parameters(flatten(run["parameters"]))
    labels |= {key: settings.pop(key) for key in list(settings) if key.startswith(_INCIDENTAL)}
    labels |= flatten({"id": run.get("id"), "repeat": run.get("repeat"), "folder": folder.parent.parent}, "sweep.")
    labels |= flatten({"error": run.get("message")})
    ran = ran or RunRecord(str(folder), "", {"tool": "dlio"})
    varied = [translator.own_key(name) for name in variables]
    settings = settings | ran.settings | flatten({"host": labels.get("sweep.host")})
    labels = labels | ran.labels
    return replace(
        ran,
        status=str(run.get("status")),
        settings=settings,
        labels=labels,
        varied=varied,
        scale_keys=translator.scale_keys,
    )
