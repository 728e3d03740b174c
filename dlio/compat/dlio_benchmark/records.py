"""Reads DLIO's `summary.json` as a record for reports."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from dlio.documents import Json, Model, means
from dlio.encoding import decode_text
from dlio.report.record import DURABLE, THROUGHPUT, RunRecord, Value, dig, flatten, numbers
from dlio.report.results import split_workload
from dlio.results.loading import parse_model

_FILE_NAME = re.compile(r"summary(\.\d+)?\.json")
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
_EPOCH_METRICS = {"train_throughput_samples_per_second": THROUGHPUT, "train_au_percentage": "train.au_percent"}


class _Summary(Model):
    """What a report reads of a summary. DLIO's releases differ in which fields they write."""

    num_accelerators: int = means("Ranks.")
    metric: Json = means("The figures, under the names of `_METRICS` and `_EPOCH_METRICS`.")
    num_hosts: int | None = means("That they ran on.", default=None)
    hostname: str | None = means("Rank 0's.", default=None)
    start: str | None = means("In local time.", default=None)
    epochs: int | None = means("Of training.", default=None)
    num_files_train: int | None = means("The workload's key.", default=None)
    num_samples_per_file: int | None = means("The workload's key.", default=None)
    host_cpu_count: list[Value] | Value = means("Of each host.", default=None)
    host_memory_GB: list[Value] | Value = means("Of each host.", default=None)
    host_processor_name: str | None = means("Rank 0's.", default=None)
    host_cpuinfo: Json | None = means("Rank 0's /proc/cpuinfo.", default=None)
    status: str | None = means("Only dlio writes this.", default=None)
    checkpoint_durable: bool | None = means("Only dlio writes this.", default=None)


def result_behind(path: Path, head: str) -> Path:
    """For a summary that dlio wrote, return the result beside it, which says more. Otherwise return `path`."""
    if path.name.startswith("summary.") and '"schema"' in head:
        result = path.with_name(path.name.replace("summary", "result", 1))
        if result.is_file():
            return result
    return path


def may_be_summary(path: Path, head: str) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name)) or '"num_accelerators"' in head


def _hydra_workload(folder: Path) -> object:
    """Hydra leaves DLIO's workload beside the summary. MLPerf Storage has it use the second of these folders."""
    for name in (".hydra", "dlio_config"):
        with suppress(OSError, yaml.YAMLError):
            return dig(yaml.safe_load(decode_text((folder / name / "config.yaml").read_bytes())), "workload")
    return None


def _epochs(metric: Json) -> list[dict[str, float]]:
    series = [metric[name] for name in _EPOCH_METRICS if isinstance(metric.get(name), list)]
    if len(series) < len(_EPOCH_METRICS):
        return []
    return [numbers(dict(zip(_EPOCH_METRICS.values(), epoch, strict=True))) for epoch in zip(*series, strict=False)]


def from_summary(path: Path, document: object) -> list[RunRecord]:
    """Return the run of a summary, or none if the parsed JSON is something else."""
    if dig(document, "num_accelerators") is None or not isinstance(dig(document, "metric"), dict):
        return []
    summary = parse_model(_Summary, document, path)
    settings, labels = split_workload(path, _hydra_workload(path.parent))
    recorded = {
        "accelerators": summary.num_accelerators,
        "hosts": summary.num_hosts,
        "host": summary.hostname,
        "dataset.num_files_train": summary.num_files_train,
        "dataset.num_samples_per_file": summary.num_samples_per_file,
        "train.epochs": summary.epochs,
        "tool": "DLIO",
    }
    settings |= flatten(recorded)
    labels |= flatten({"device_type": "emulated", "started": summary.start, DURABLE: summary.checkpoint_durable})
    metric = numbers(summary.metric)
    figures = {ours: metric[theirs] * unit for theirs, (ours, unit) in _METRICS.items() if theirs in metric}
    hosts = {
        "cpu_count": summary.host_cpu_count,
        "memory_GB": summary.host_memory_GB,
        "processor_name": summary.host_processor_name,
        "cpu.model": dig(summary.host_cpuinfo, "model name"),
    }
    status = summary.status or ("ok" if figures else "failed")
    epochs = _epochs(summary.metric)
    return [RunRecord(str(path), status, settings, figures, labels, epochs, system=flatten(hosts, "system."))]
