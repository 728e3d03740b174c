"""Times a workload's real step, and gives the workload whose emulated step takes as long."""

import os
import tempfile
from contextlib import ExitStack
from typing import Literal, NamedTuple

from dlio.cluster import Cluster
from dlio.documents import Json, Model, means
from dlio.errors import UsageError
from dlio.meters.progress import Progress
from dlio.phases.train.real_step import resolve_step
from dlio.results.models.real_step import Latency, RealStepFigures
from dlio.runner import Runner
from dlio.storage.glob_pattern import is_pattern
from dlio.workload import Parameters, Workload
from dlio.workload.evaluation import evaluated_epochs
from dlio.workload.keys import changed, completed, value_of, with_defaults
from dlio.workload.keys.real_model import EMULATION_KEYS, NETWORK_KEYS
from dlio.workload.schema import declared_keys

_REAL_KEYS = (*NETWORK_KEYS, "train.compute", "train.phase", "train.warmup_steps", "reader.pin_memory")
_ONLY_THE_REAL_STEP = {
    "workflow.generate_data": False,
    "workflow.evaluation": False,
    "workflow.checkpoint": False,
    "workflow.profiling": False,
    "workflow.train": True,
    "train.compute": "model",
    "metric.size_rule": None,
    "output.log_file": None,
}


class Calibration(Model):
    """What `dlio calibrate --json` prints."""

    schema: int = means("The version of this format.", default=1)
    input: Literal["files", "synthetic"] = means("What the step was timed on.")
    ranks: int = means("That stepped together.")
    steps: int = means("That were timed.")
    model: RealStepFigures = means("What ran, and how fast.")
    workload: Json = means("The keys of the workload that emulates it, without those at their defaults.")
    warnings: list[str] = means("What to know before trusting the times.")
    output: str | None = means("The file that the workload was written to.", default=None)


class _Timing(NamedTuple):
    model: RealStepFigures
    latency: Latency
    steps: int
    warnings: list[str]


def _has_files(workload: Workload) -> bool:
    folder = workload.dataset.data_folder
    found = os.path.isfile(folder) or (os.path.isdir(folder) and os.listdir(folder)) or is_pattern(folder)
    return bool(found) and workload.reader.data_loader != "synthetic"


def _on_synthetic_input(workload: Workload, steps: int, ranks: int) -> Workload:
    """Return a workload that reads nothing, and has only the network and the batch of this one."""
    kept = (*_REAL_KEYS, "framework", "model.name", "reader.batch_size", "train.seed", "train.accelerators_per_rank")
    values = {key: value_of(workload, key) for key in kept}
    values |= {
        "reader.data_loader": "synthetic",
        "dataset.num_files_train": ranks,
        "dataset.num_samples_per_file": steps * workload.reader.batch_size,
        "dataset.record_length_bytes": 1,
    }
    return completed(Workload(), values)


def _timed(workload: Workload, cluster: Cluster, progress: Progress) -> _Timing:
    with ExitStack() as stack:
        folder = cluster.first(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
        result = Runner(completed(workload, {"output.folder": folder}), cluster, progress).execute()
    assert result.model
    assert result.train
    if not result.model.latency_seconds:
        raise UsageError("the dataset has less than one batch for each rank. Use more samples, or --synthetic.")
    return _Timing(result.model, result.model.latency_seconds, result.train.steps, result.warnings)


def _changed_keys(workload: Workload) -> Json:
    """Return the keys that are not at their defaults, nested. Secrets are dumped as None, and so left out."""
    everything = workload.to_json()
    nested: Json = {}
    for key in changed(workload, *(key for key, _ in declared_keys())):
        *sections, name = key.split(".")
        source = everything
        for section in sections:
            source = source[section]
        if source[name] is None:
            continue
        target = nested
        for section in sections:
            target = target.setdefault(section, {})
        target[name] = source[name]
    return nested


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.5g}")


def _training_keys(timing: _Timing) -> Parameters:
    profile = timing.model.latency_profile if timing.latency.stdev else None
    return {
        "train.computation_time": _rounded(timing.latency.mean),
        "train.computation_time_stdev": _rounded(timing.latency.stdev),
        "train.computation_time_shape": tuple(map(_rounded, profile or ())),
    }


def _evaluation_keys(latency: Latency) -> Parameters:
    return {
        "evaluation.eval_time": _rounded(latency.mean),
        "evaluation.eval_time_stdev": _rounded(latency.stdev),
        "evaluation.eval_time_distribution": "gamma" if latency.stdev else "normal",
    }


def calibrate(workload: Workload, steps: int, cluster: Cluster, progress: Progress, *, synthetic: bool) -> Calibration:
    """Time the step on the workload's files if they are here, unless `synthetic`. Every rank calls this."""
    if workload.model.requests:
        raise UsageError(
            "an emulated step is one wait, and cannot stand for several requests. Leave model.requests unset."
        )
    real = resolve_step(completed(workload, _ONLY_THE_REAL_STEP))
    reads = not synthetic and cluster.first(lambda: _has_files(workload))
    on_files = completed(real, {"train.total_training_steps": steps, "train.epochs": 1})
    timing = _timed(on_files if reads else _on_synthetic_input(real, steps, cluster.size), cluster, progress)
    if timing.steps < steps / 2:  # The dataset is small, so it takes several epochs.
        timing = _timed(completed(on_files, {"train.epochs": round(steps / timing.steps)}), cluster, progress)
    values = _training_keys(timing)
    if evaluated_epochs(workload):
        forward = completed(real, {"train.phase": "inference", "reader.batch_size": workload.reader.batch_size_eval})
        values |= _evaluation_keys(_timed(_on_synthetic_input(forward, steps, cluster.size), cluster, progress).latency)
    warnings = [text for text in timing.warnings if "loss is not finite" in text]
    if timing.latency.stdev > timing.latency.mean / 4:
        warnings.append("The step varied by more than a quarter of its mean. Calibrate on an idle machine.")
    emulation = completed(with_defaults(workload, *_REAL_KEYS, *EMULATION_KEYS), values)
    return Calibration(
        input="files" if reads else "synthetic",
        ranks=cluster.size,
        steps=timing.steps,
        model=timing.model,
        workload=_changed_keys(emulation),
        warnings=warnings,
    )
