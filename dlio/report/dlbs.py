"""Records from DLBS's logs, which hold `__key__=JSON` lines among a framework's output."""

import json
import re
from pathlib import Path

from dlio.report.record import THROUGHPUT, Document, RunRecord, Value, flatten, number

_LINE = re.compile(r"[ \t]*__([\w.-]+?)__[ \t]*=(.+)")
_OURS = {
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


def parameters_in(path: Path) -> tuple[Document, list[str]]:
    """Return each key's last value, and warnings."""
    found = {}
    warnings = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for place, line in enumerate(lines, 1):
            if match := _LINE.match(line):
                try:
                    found[match[1]] = json.loads(match[2].strip() or "null")
                except ValueError:
                    warnings.append(f"{path}, line {place}: the value of {match[1]} is not JSON, and is left out.")
    return found, warnings


def our_key(name: str) -> str:
    return _OURS.get(name, name)


def split_parameters(keys: dict[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
    """Return settings and labels. A parameter that has a key of ours keeps DLBS's name as a label."""
    labels = {key: value for key, value in keys.items() if key in _OURS or _DERIVED.fullmatch(key)}
    return {our_key(key): value for key, value in keys.items() if not _DERIVED.fullmatch(key)}, labels


def from_log(path: Path, found: Document, warnings: list[str]) -> RunRecord:
    others = {"results", *_FRAMEWORKS} - {str(found.get(f"exp.{name}")) for name in ("framework", "framework_family")}
    keys = flatten({key: value for key, value in found.items() if key.partition(".")[0] not in others})
    settings, labels = split_parameters(keys)
    count = keys.get("launch.ranks") or keys.get("exp.num_replicas") or keys.get("exp.num_gpus") or 1
    settings |= flatten({"tool": "DLBS", "model.name": keys.get("exp.model_title"), "accelerators": count})
    labels |= flatten({"effective_batch": keys.get("exp.effective_batch"), "error": keys.get("exp.status_msg")})
    milliseconds, rate = (number(found.get(f"results.{name}")) for name in ("time", "throughput"))
    if not milliseconds or milliseconds < 0:  # DLBS's own test of a failure
        said = keys.get("exp.status")
        status = str(said) if said in ("skipped", "disabled", "simulate") else "failed"
        return RunRecord(str(path), status, settings, labels=labels, warnings=warnings)
    figures = {"batch_seconds": milliseconds / 1000} | ({THROUGHPUT: rate} if rate else {})
    return RunRecord(str(path), "ok", settings, figures, labels, warnings=warnings)
