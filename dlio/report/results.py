"""Makes records of dlio's own results, and of the runs of its sweeps."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from dlio.documents import Json, Model
from dlio.report.record import DURABLE, LABELS, RunRecord, Value, flatten, numbers
from dlio.report.sweep_files import SweepRun
from dlio.report.translator import RecordTranslator
from dlio.report.views import parts_of
from dlio.results.loading import StoredResult
from dlio.results.models.run import RunResult
from dlio.results.models.stress import StressResult
from dlio.results.models.system import HostKind
from dlio.workload import load_workload

# Runs that differ only in keys that begin with one of these are repeats, unless those keys are users' labels.
_INCIDENTAL = (
    "output.",
    "monitor.prometheus_",
    "profiling.logdir",
    "workflow.debug",
    "workflow.generate_data",
    "dataset.keep_files",
)


def _is_incidental(key: str) -> bool:
    return key.startswith(_INCIDENTAL) and not key.startswith(LABELS)


@cache
def default_keys() -> Json:
    """Return the workload in which no key is set. The caller must not change it."""
    return load_workload().to_json()


def _with_defaults(keys: Json, defaults: Json) -> Json:
    """Give the keys that came after a result was stored their defaults, which is how that run behaved."""
    completed = defaults | keys
    for name, section in keys.items():
        if isinstance(section, dict) and isinstance(defaults.get(name), dict):
            completed[name] = _with_defaults(section, defaults[name])
    return completed


def split_workload(path: Path, workload: object) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return settings and labels. A run whose workload is not known is a repeat of no other."""
    keys = flatten(workload)
    if not keys.get("workflow.checkpoint"):
        keys.pop("checkpoint.fsync", None)  # It has no effect then, and releases differ in its default.
    labels = {key: keys.pop(key) for key in list(keys) if _is_incidental(key)}
    return keys or {"path": str(path)}, labels


def settings_of(path: Path, workload: Json | None) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return the settings and the labels of a workload that dlio stored."""
    return split_workload(path, workload and _with_defaults(workload, default_keys()))


def _distinct(values: Iterable[Value]) -> Value:
    """Return the one value that is set, or several as `a / b`."""
    known = [value for value in dict.fromkeys(values) if value is not None]
    return " / ".join(map(str, known)) if known[1:] else next(iter(known), None)


def _host_keys(host: HostKind) -> dict[str, Value]:
    gpus = host.gpus or []
    summaries = {
        "hosts": None,  # The names would make each machine a system of its own.
        "gpus": {
            "count": len(gpus) or None,
            "name": _distinct(gpu.name for gpu in gpus),
            "driver": _distinct(gpu.driver for gpu in gpus),
            "power_limit_watts": _distinct(gpu.power_limit_watts for gpu in gpus),
        },
        "network": {
            "bits_per_second": _distinct(interface.bits_per_second for interface in host.network),
            "mtu": _distinct(interface.mtu for interface in host.network),
        },
    }
    return flatten(host.to_json() | summaries, "system.")


def system_keys(hosts: Iterable[HostKind]) -> dict[str, Value]:
    """Return the `system.*` keys. Where hosts differ, a key has the value of each kind."""
    kinds = list(map(_host_keys, hosts))
    keys = dict.fromkeys(key for kind in kinds for key in kind)
    return {key: _distinct(kind.get(key) for kind in kinds) for key in keys}


def _figures(result: StoredResult) -> dict[str, float]:
    sections: dict[str, Model | None] = {"train": result.train, "io": result.io}
    if isinstance(result, StressResult):
        return numbers(sections | {"loader": result.loader})
    if parts := {view.name: part for view, part in parts_of(result)}:
        sections = sections | parts if result.train and result.train.samples else parts
    sections |= {
        "checkpoint": result.checkpoint,
        "evaluation": result.evaluation,
        "dataset": result.dataset,
        "index": result.index,
        "collective": result.collective,
        "steady": result.steady,
    }
    if result.model:
        sections |= {"model.latency_seconds": result.model.latency_seconds, "model.dli": result.model.dli}
    return numbers(sections) | numbers(result.phases, "phases.")


def _rate_series(result: RunResult) -> dict[str, list[float | None]]:
    series = {}
    if result.train:  # Only the spread is used, and the bytes vary between epochs as the samples do.
        series["io.bytes_per_second"] = [epoch.samples_per_second for epoch in result.train.epochs]
    if result.evaluation:
        series["evaluation.samples_per_second"] = [epoch.samples_per_second for epoch in result.evaluation.epochs]
    if result.checkpoint:
        series["checkpoint.write_bytes_per_second"] = [write.bytes_per_second for write in result.checkpoint.writes]
        series["checkpoint.read_bytes_per_second"] = [read.bytes_per_second for read in result.checkpoint.reads]
    for view, part in parts_of(result):
        series |= view.rate_series(part)
    return series


def _run_labels(result: RunResult, settings: dict[str, Value]) -> dict[str, Value]:
    labels: dict[str, Value] = {}
    if settings.get("train.compute") == "model":
        device = result.model.device if result.model else str(settings.get("model.device"))
        labels["device_type"] = device.lower().partition(":")[0].replace("cuda", "gpu")
    checkpoints = result.checkpoint
    if checkpoints and (checkpoints.count or checkpoints.read_count):
        labels["checkpoint.folder"] = checkpoints.folder
        labels["checkpoint.file_system"] = checkpoints.file_system
        labels[DURABLE] = checkpoints.durable
    return flatten(labels)


def from_result(path: Path, result: StoredResult) -> RunRecord:
    """Return the record of a run, or of `dlio.stress`, whose result is stored at `path`."""
    settings, labels = settings_of(path, result.workload)
    settings |= {"accelerators": result.accelerators, "ranks": result.ranks, "hosts": result.hosts, "tool": "dlio"}
    labels["device_type"] = "emulated"
    labels |= flatten({"started": result.started, "error": result.error, "verdict": result.verdict})
    record = RunRecord(str(path), result.status, settings, _figures(result), labels, result=result)
    if isinstance(result, RunResult):
        if result.per_rank:
            record.settings["host"] = result.per_rank[0].host
        if result.train:
            record.epochs = [numbers(epoch, "train.") for epoch in result.train.epochs]
        record.labels |= _run_labels(result, settings)
        record.rate_series = _rate_series(result)
        record.system = system_keys(result.system)
    return record


def from_sweep(
    folder: Path, run: SweepRun, measured: RunRecord | None, variables: list[str], translator: RecordTranslator
) -> RunRecord:
    """Return the record of the sweep's run in `folder`. `measured` is the record of its result, if it left one."""
    settings, labels = translator.split_parameters(flatten(run.parameters))
    labels |= {key: settings.pop(key) for key in list(settings) if _is_incidental(key)}
    labels |= flatten({"id": run.id, "repeat": run.repeat, "folder": folder.parent.parent}, "sweep.")
    labels |= flatten({"error": run.message})
    measured = measured or RunRecord(str(folder), "", {"tool": "dlio"})
    return replace(
        measured,
        status=run.status,
        settings=settings | measured.settings | flatten({"host": labels.get("sweep.host")}),
        labels=labels | measured.labels,
        varied=[translator.own_key(name) for name in variables],
        scale_keys=translator.scale_keys,
    )
