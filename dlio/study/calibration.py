"""Times a workload's real step, and gives the workload whose emulated step takes as long."""

import glob
import os
import tempfile
from contextlib import ExitStack
from functools import reduce
from typing import Any

from dlio.cluster import Cluster
from dlio.errors import UsageError
from dlio.meters.progress import Progress
from dlio.phases.train.real_step import resolve_step
from dlio.runner import Job
from dlio.workload import Workload
from dlio.workload.evaluation import evaluated_epochs
from dlio.workload.keys import changed, completed, value_of, with_defaults
from dlio.workload.keys.real_model import EMULATION_KEYS, NETWORK_KEYS
from dlio.workload.schema import declared_keys

Document = dict[str, Any]

_REAL_KEYS = (*NETWORK_KEYS, "train.compute", "train.phase", "train.warmup_steps", "reader.pin_memory")
_ALONE: Document = {f"workflow.{name}": False for name in ("generate_data", "evaluation", "checkpoint", "profiling")}
_ALONE |= {"workflow.train": True, "train.compute": "model", "metric.size_rule": None, "output.log_file": None}


def _has_files(workload: Workload) -> bool:
    folder = workload.dataset.data_folder
    found = os.path.isfile(folder) or (os.path.isdir(folder) and os.listdir(folder)) or glob.has_magic(folder)
    return bool(found) and workload.reader.data_loader != "synthetic"


def _on_synthetic_input(workload: Workload, steps: int, ranks: int) -> Workload:
    """Only the network and the batch are kept."""
    kept = (*_REAL_KEYS, "framework", "model.name", "reader.batch_size", "train.seed", "train.accelerators_per_rank")
    values = {key: value_of(workload, key) for key in kept} | {"reader.data_loader": "synthetic"}
    values |= {"dataset.num_files_train": ranks, "dataset.num_samples_per_file": steps * workload.reader.batch_size}
    return completed(Workload.model_construct(), values | {"dataset.record_length_bytes": 1})


def _timed(workload: Workload, cluster: Cluster, progress: Progress) -> Document:
    with ExitStack() as stack:
        folder = cluster.first(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
        result = Job(completed(workload, {"output.folder": folder}), cluster, progress).execute()
    if not result["model"]["latency_seconds"]:
        raise UsageError("the dataset has less than one batch for each rank. Use more samples, or --synthetic.")
    return result


def _as_keys(workload: Workload) -> Document:
    """Return the keys that are not at their defaults, nested. Secrets are dumped as None, and so left out."""
    everything = workload.model_dump(mode="json")
    nested = Document()
    for key in changed(workload, *(key for key, _ in declared_keys())):
        *sections, name = key.split(".")
        if (value := reduce(dict.__getitem__, (*sections, name), everything)) is not None:
            reduce(lambda tree, section: tree.setdefault(section, {}), sections, nested)[name] = value
    return nested


def _short(seconds: float) -> float:
    return float(f"{seconds:.5g}")


def calibrate(workload: Workload, steps: int, cluster: Cluster, progress: Progress, *, synthetic: bool) -> Document:
    """Every rank calls this. The step is timed on the workload's files where they are here, unless `synthetic`."""
    if workload.model.requests:
        raise UsageError(
            "an emulated step is one wait, and cannot stand for several requests. Leave model.requests unset."
        )
    real = resolve_step(completed(workload, _ALONE))
    reads = not synthetic and cluster.first(lambda: _has_files(workload))
    trial = completed(real, {"train.total_training_steps": steps, "train.epochs": 1})
    result = _timed(trial if reads else _on_synthetic_input(real, steps, cluster.size), cluster, progress)
    if (taken := result["train"]["steps"]) < steps / 2:
        result = _timed(completed(trial, {"train.epochs": round(steps / taken)}), cluster, progress)
    model = result["model"]
    latency = result["model"]["latency_seconds"]
    values: Document = {
        "train.computation_time": _short(latency["mean"]),
        "train.computation_time_stdev": _short(latency["stdev"]),
        "train.computation_time_shape": tuple(map(_short, model["latency_profile"])) if latency["stdev"] else (),
    }
    if evaluated_epochs(workload):
        forward = completed(real, {"train.phase": "inference", "reader.batch_size": workload.reader.batch_size_eval})
        times = _timed(_on_synthetic_input(forward, steps, cluster.size), cluster, progress)["model"]["latency_seconds"]
        values |= {"evaluation.eval_time": _short(times["mean"]), "evaluation.eval_time_stdev": _short(times["stdev"])}
        values["evaluation.eval_time_distribution"] = "gamma" if times["stdev"] else "normal"
    warnings = [text for text in result["warnings"] if "loss is not finite" in text]
    if latency["stdev"] > latency["mean"] / 4:
        warnings.append("The step varied by more than a quarter of its mean. Calibrate on an idle machine.")
    return {
        "schema": 1,
        "input": "files" if reads else "synthetic",
        "ranks": cluster.size,
        "steps": result["train"]["steps"],
        "model": model,
        "workload": _as_keys(completed(with_defaults(workload, *_REAL_KEYS, *EMULATION_KEYS), values)),
        "warnings": warnings,
    }
