"""Reads DLIO's `summary.json` as a record for reports."""

import re
from contextlib import suppress
from pathlib import Path

import yaml

from dlio.report.record import DURABLE, THROUGHPUT, Document, RunRecord, dig, flatten, listed, numbers
from dlio.report.results import split_workload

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


def result_behind(path: Path, head: str) -> Path:
    """For a summary that dlio wrote, return the result beside it, which says more. Otherwise return `path`."""
    if path.name.startswith("summary.") and '"schema"' in head:
        result = path.with_name(path.name.replace("summary", "result", 1))
        if result.is_file():
            return result
    return path


def may_be_summary(path: Path, head: str) -> bool:
    return bool(_FILE_NAME.fullmatch(path.name)) or '"num_accelerators"' in head


def is_summary(document: Document) -> bool:
    return "num_accelerators" in document and isinstance(document.get("metric"), dict)


def _hydra_workload(folder: Path) -> object:
    """Hydra leaves DLIO's workload beside the summary. MLPerf Storage has it use the second of these folders."""
    for name in (".hydra", "dlio_config"):
        with suppress(OSError, yaml.YAMLError):
            return dig(yaml.safe_load((folder / name / "config.yaml").read_bytes()), "workload")
    return None


def from_summary(path: Path, summary: Document) -> RunRecord:
    settings, labels = split_workload(path, _hydra_workload(path.parent))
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
    series = [listed(summary, f"metric.{name}") for name in _EPOCH_METRICS]
    epochs = [numbers(dict(zip(_EPOCH_METRICS.values(), epoch, strict=True))) for epoch in zip(*series, strict=False)]
    hosts = {name: summary.get(f"host_{name}") for name in ("cpu_count", "memory_GB", "processor_name")}
    system = flatten(hosts | {"cpu.model": dig(summary, "host_cpuinfo.model name")}, "system.")
    status = str(summary.get("status") or ("ok" if figures else "failed"))
    return RunRecord(str(path), status, settings, figures, labels, epochs, system)
