"""Records from dlio's `result.json` and `run.json`, and from DLIO's `summary.json`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from dlio.errors import UsageError
from dlio.report.dlbs import our_key, split_parameters
from dlio.report.record import DURABLE, THROUGHPUT, Document, RunRecord, Value, dig, flatten, listed, numbers
from dlio.results.builder import SCHEMA
from dlio.results.time_breakdown import PARTS

_FIGURES = ("train", "io", "checkpoint", "evaluation", "dataset", "index", "collective", "loader")
_MODEL_FIGURES = ("latency_seconds", "dli")
_INCIDENTAL = ("output.", "profiling.logdir", "workflow.debug", "workflow.generate_data", "dataset.keep_files")
# DLIO's name for a figure, ours, and the size of its unit in ours.
_METRICS = {
    "train_throughput_mean_samples_per_second": (THROUGHPUT, 1),
    "train_au_mean_percentage": ("train.au_percent", 1),
    "train_sustained_au_percentage": ("train.sustained_au_percent", 1),
    "train_goodput_percentage": ("train.goodput_percent", 1),
    "train_io_mean_MB_per_second": ("io.bytes_per_second", 2**20),
    "eval_throughput_mean_samples_per_second": ("evaluation.samples_per_second", 1),
    "eval_au_mean_percentage": ("evaluation.au_percent", 1),
    "save_checkpoint_io_mean_GB_per_second": ("checkpoint.write_bytes_per_second", 2**30),
    "load_checkpoint_io_mean_GB_per_second": ("checkpoint.read_bytes_per_second", 2**30),
}
# Release 0.1.0 took the whole host for usable. Without these fields, its runs would be repeats of no later one.
_OF_THE_WHOLE_HOST = {
    "system.cpu.usable_threads": "system.cpu.threads",
    "system.installed_memory_bytes": "system.memory_bytes",
}
_OF_EPOCHS = {"train_throughput_samples_per_second": THROUGHPUT, "train_au_percentage": "train.au_percent"}


def _split(path: Path, workload: object) -> tuple[dict[str, Value], dict[str, Value]]:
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
    settings, labels = _split(path, result["workload"])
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


def from_sweep(folder: Path, run: Document, ran: RunRecord | None, variables: list[str]) -> RunRecord:
    """`run` is a sweep's `run.json`, and `ran` the result beside it."""
    settings, labels = split_parameters(flatten(run["parameters"]))
    labels |= {key: settings.pop(key) for key in list(settings) if key.startswith(_INCIDENTAL)}
    labels |= flatten({"id": run.get("id"), "repeat": run.get("repeat"), "folder": folder.parent.parent}, "sweep.")
    labels |= flatten({"error": run.get("message")})
    ran = ran or RunRecord(str(folder), "", {"tool": "dlio"})
    varied = [our_key(name) for name in variables]
    settings = settings | ran.settings | flatten({"host": labels.get("sweep.host")})
    labels = labels | ran.labels
    return replace(ran, status=str(run.get("status")), settings=settings, labels=labels, varied=varied)


def _hydra_workload(folder: Path) -> object:
    """Hydra leaves DLIO's workload beside the summary. MLPerf Storage has it use the second of these folders."""
    for name in (".hydra", "dlio_config"):
        with suppress(OSError, yaml.YAMLError):
            return dig(yaml.safe_load((folder / name / "config.yaml").read_bytes()), "workload")
    return None


def from_summary(path: Path, summary: Document) -> RunRecord:
    settings, labels = _split(path, _hydra_workload(path.parent))
    names = {
        "accelerators": "num_accelerators",
        "hosts": "num_hosts",
        "host": "hostname",
        "dataset.num_files_train": "num_files_train",
        "dataset.num_samples_per_file": "num_samples_per_file",
        "train.epochs": "epochs",
    }
    settings |= flatten({ours: summary.get(theirs) for ours, theirs in names.items()} | {"tool": "DLIO"})
    labels |= flatten({"device_type": "emulated", "started": summary.get("start")})
    labels |= flatten({DURABLE: summary.get("checkpoint_durable")})
    metric = numbers(summary["metric"])
    figures = {ours: metric[theirs] * unit for theirs, (ours, unit) in _METRICS.items() if theirs in metric}
    series = [listed(summary, f"metric.{name}") for name in _OF_EPOCHS]
    epochs = [numbers(dict(zip(_OF_EPOCHS.values(), epoch, strict=True))) for epoch in zip(*series, strict=False)]
    hosts = {name: summary.get(f"host_{name}") for name in ("cpu_count", "memory_GB", "processor_name")}
    system = flatten(hosts | {"cpu.model": dig(summary, "host_cpuinfo.model name")}, "system.")
    status = str(summary.get("status") or ("ok" if figures else "failed"))
    return RunRecord(str(path), status, settings, figures, labels, epochs, system)
