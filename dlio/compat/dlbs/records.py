"""Reads DLBS's logs as records for reports."""

import re
from pathlib import Path

from dlio.compat.dlbs.log_lines import parameters_in
from dlio.report.record import THROUGHPUT, RunRecord, Value, flatten, number

SCALE_KEYS = frozenset({"exp.num_gpus", "exp.num_replicas", "exp.gpus"})

_OWN_KEYS = {
    "exp.model": "model.name",
    "exp.framework": "framework",
    "exp.dtype": "model.precision",
    "exp.phase": "train.phase",
    "exp.replica_batch": "reader.batch_size",
    "launch.ranks": "ranks",
    "exp.num_nodes": "hosts",
    "exp.device_type": "device_type",
}
# A log holds the parameters of all of these, and only its own framework's change anything.
_FRAMEWORKS = (
    *("caffe", "bvlc_caffe", "nvidia_caffe", "intel_caffe", "caffe2", "mxnet"),
    *("tensorflow", "nvcnn", "nvtfcnn", "pytorch", "tensorrt", "openvino"),
)
# These name a run, or DLBS computes them from others.
_DERIVED = re.compile(
    r"exp\.(id|log_file|status|status_msg|rerun|model_title|gpus|effective_batch|num_\w*(gpus|replicas))"
    r"|sweep\..*|runtime\.(visible_gpus|EXPORT_\w+)|\w+\.(args|env|(docker|model|mpi)_args|(model|solver)_(file|dir)|solver)"
)


def own_key(name: str) -> str:
    return _OWN_KEYS.get(name, name)


def split_parameters(keys: dict[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return settings and labels. A parameter that has a key of ours keeps DLBS's name as a label."""
    labels = {key: value for key, value in keys.items() if key in _OWN_KEYS or _DERIVED.fullmatch(key)}
    return {own_key(key): value for key, value in keys.items() if not _DERIVED.fullmatch(key)}, labels


def from_log(path: Path) -> list[RunRecord]:
    """Return the run of a log, or none if the file is some other program's."""
    found, warnings = parameters_in(path)
    if not any(key.startswith("exp.") for key in found):
        return []
    others = {"results", *_FRAMEWORKS} - {str(found.get(f"exp.{name}")) for name in ("framework", "framework_family")}
    keys = flatten({key: value for key, value in found.items() if key.partition(".")[0] not in others})
    settings, labels = split_parameters(keys)
    count = keys.get("launch.ranks") or keys.get("exp.num_replicas") or keys.get("exp.num_gpus") or 1
    settings |= flatten({"tool": "DLBS", "model.name": keys.get("exp.model_title"), "accelerators": count})
    labels |= flatten({"effective_batch": keys.get("exp.effective_batch"), "error": keys.get("exp.status_msg")})
    milliseconds = number(found.get("results.time"))
    figures = {}
    if milliseconds and milliseconds > 0:  # DLBS's own test of success
        status = "ok"
        figures["batch_seconds"] = milliseconds / 1000
        if rate := number(found.get("results.throughput")):
            figures[THROUGHPUT] = rate
    elif keys.get("exp.status") in ("skipped", "disabled", "simulate"):
        status = str(keys["exp.status"])
    else:
        status = "failed"
    return [RunRecord(str(path), status, settings, figures, labels, warnings=warnings, scale_keys=SCALE_KEYS)]
