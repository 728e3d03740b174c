"""`summary.json`: a result under the names that DLIO gives it, for tools that read DLIO's. MB and GB are binary."""

import os
import socket
from collections.abc import Sequence
from datetime import datetime
from statistics import fmean, pstdev

from dlio.documents import Json
from dlio.meters.sysfs import proc_fields
from dlio.results.models.checkpoint import Checkpoints
from dlio.results.models.io import DatasetSize
from dlio.results.models.run import RunResult
from dlio.results.models.steps import Train, TrainEpoch
from dlio.results.system import each_host

_MIB = 2**20
_GIB = 2**30


def _mean_and_stdev(pattern: str, values: Sequence[float | None]) -> Json:
    known = [value for value in values if value is not None]
    return {pattern % "mean": fmean(known) if known else None, pattern % "stdev": pstdev(known) if known else None}


def _expectation(phase: Train, keys: Json) -> str | None:
    """An AU that was not measured, for want of steps or of a step that takes time, neither meets nor fails it."""
    if phase.au_percent is None or not phase.compute_seconds:
        return None
    return "success" if phase.au_percent >= 100 * keys["metric"]["au"] else "fail"


def _io_rate(epoch: TrainEpoch, dataset: DatasetSize, keys: Json) -> float | None:
    """DLIO multiplies samples by their size. That is too much where they are compressed, kept or partly read."""
    if (samples := epoch.samples_per_second) is None:
        return None
    read = epoch.bytes_per_second
    if read is None:  # a framework's loader does not tell
        read = samples * dataset.bytes / dataset.samples
    return float(min(samples * (keys["dataset"]["record_length_bytes"] or 0), read)) / _MIB


def _of_phase(name: str, phase: Train, dataset: DatasetSize, keys: Json) -> Json:
    epochs = phase.epochs
    utilisations = [epoch.au_percent for epoch in epochs]
    rates = [epoch.samples_per_second for epoch in epochs]
    return {
        f"{name}_au_percentage": utilisations,
        **_mean_and_stdev(f"{name}_au_%s_percentage", utilisations),
        f"{name}_au_mean_percentage": phase.au_percent,  # the result's own, which weighs the epochs by their time
        f"{name}_au_meet_expectation": _expectation(phase, keys),
        f"{name}_sustained_au_percentage": phase.sustained_au_percent,
        f"{name}_goodput_percentage": phase.goodput_percent,
        f"{name}_throughput_samples_per_second": rates,
        **_mean_and_stdev(f"{name}_throughput_%s_samples_per_second", rates),
        **_mean_and_stdev(f"{name}_io_%s_MB_per_second", [_io_rate(epoch, dataset, keys) for epoch in epochs]),
    }


def _of_checkpoints(section: Checkpoints) -> Json:
    metric: Json = {}
    for name, entries in (("save", section.writes), ("load", section.reads)):
        if entries:
            rates = [entry.bytes / _GIB / entry.seconds for entry in entries if entry.seconds]
            metric |= _mean_and_stdev(f"{name}_checkpoint_io_%s_GB_per_second", rates)
            metric |= _mean_and_stdev(
                f"{name}_checkpoint_duration_%s_seconds", [entry.seconds / entry.merged for entry in entries]
            )
            metric["checkpoint_size_GB"] = entries[0].bytes / _GIB
    return metric


def dlio_summary(result: RunResult) -> Json:
    """A run that did not end well has no metrics, so that no tool takes a part of it for the whole."""
    keys = result.workload
    evaluation = result.evaluation
    metric = Json()
    epochs = sum(epoch.merged for epoch in result.train.epochs) if result.train else 0
    if result.status == "ok":
        metric |= (
            _of_phase("train", result.train, result.dataset, keys) if epochs and result.train and result.dataset else {}
        )
        metric |= _of_phase("eval", evaluation, evaluation.dataset, keys) if evaluation else {}
        metric |= _of_checkpoints(result.checkpoint) if result.checkpoint else {}
    machines = each_host(result.system)
    files = result.dataset or result.generate
    per_host = (files.bytes if files else 0) / result.hosts
    return {
        "schema": 1,
        "status": result.status,
        "official": False,  # MLPerf's results must come from MLCommons' own code.
        "verdict": result.verdict.to_json(),
        **{
            f"checkpoint_{name}": getattr(result.checkpoint, name, None)
            for name in ("folder", "file_system", "durable")
        },
        "size_rule": result.size_rule and result.size_rule.to_json(),
        "start": datetime.fromisoformat(result.started)
        .astimezone()
        .replace(tzinfo=None)
        .isoformat("T", "microseconds"),
        "num_accelerators": result.accelerators,
        "num_hosts": result.hosts,
        "hostname": machines[0].hosts[0] if machines else socket.gethostname(),
        "metric": metric,
        "num_files_train": keys["dataset"]["num_files_train"],
        "num_files_eval": evaluation.dataset.files if evaluation else keys["dataset"]["num_files_eval"] or 0,
        "num_samples_per_file": keys["dataset"]["num_samples_per_file"],
        "host_cpu_count": [machine.cpu.usable_threads for machine in machines],
        "host_processor_name": os.uname().machine,
        "potential_caching": [int(machine.memory_bytes > per_host) for machine in machines],
        "host_cpuinfo": proc_fields("cpuinfo"),
        "host_meminfo": proc_fields("meminfo"),
        "host_memory_GB": [machine.memory_bytes / _GIB for machine in machines],
        "data_size_per_host_GB": per_host / _GIB,
        "epochs": epochs,
        "end": datetime.now().isoformat("T", "microseconds"),
    }


def companions(result: RunResult) -> dict[str, Json]:
    """Return the files that are written beside `result.json`, by their names."""
    return {"summary": dlio_summary(result)}
