"""Writes a sweep's runs as DLI's table of results."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from dlio.results.models.run import RunResult
from dlio.results.models.system import HostKind
from dlio.study.sweep.documents import HOST_KEY, StoredRun

_COLUMNS = (
    "Status;Task type;Topology name;Dataset;Framework;Inference Framework;Input blob sizes;Precision;Batch size;Mode;"
    "Parameters;Infrastructure;Average time of single pass (s);Latency;FPS"
)
_PARAMETER_TITLES = {
    "train.total_training_steps": "Iteration count",
    "model.requests": "Async request count",
    "model.threads": "Thread count",
    "model.streams": "Stream count",
    "model.provider": "Execution Providers",
}
_WITH_COLUMNS = ("model.name", "framework", "model.precision", "reader.batch_size")


class DliTable:
    """The `TableFormat` with DLI's 15 columns, separated by semicolons."""

    def is_expected(self, runs: Iterable[StoredRun]) -> bool:
        return any("dli.framework" in run.parameters for run in runs)

    def text(self, runs: Iterable[tuple[StoredRun, RunResult | None]], variables: Iterable[str]) -> str:
        out = io.StringIO()
        varied = [key for key in variables if key not in (*_WITH_COLUMNS, *_PARAMETER_TITLES)]
        rows = [_COLUMNS.split(";"), *(_row(run, result, varied) for run, result in runs)]
        csv.writer(out, delimiter=";", lineterminator="\n").writerows(rows)
        return out.getvalue()


def _infrastructure(host: HostKind) -> str:
    fields = {
        "CPU": host.cpu.model,
        "CPU family": host.cpu.architecture,
        "GPU": host.gpus[0].name if host.gpus else None,
        "RAM size": f"{host.memory_bytes // 1024} kB",
        "OS family": "Linux",
        "OS version": f"Linux-{host.kernel}",
        "Python version": host.software.python,
    }
    return ", ".join(f"{name}: {value or 'Undefined'}" for name, value in fields.items())


def _figures(result: RunResult, *, asynchronous: bool) -> list[str]:
    """Return the last three cells: the time of a pass, the latency and the FPS. An emulated step has only the last."""
    model = result.model
    if model and model.dli and model.dlbs and model.latency_seconds:
        pass_seconds = model.dlbs.batch_seconds if asynchronous else model.latency_seconds.mean
        return [f"{pass_seconds:.6f}", f"{model.dli.latency_seconds:.6f}", f"{model.dli.fps:.3f}"]
    rate = result.train.samples_per_second if result.train else None
    return ["", "", f"{rate:.3f}" if rate else ""]


def _row(run: StoredRun, result: RunResult | None, varied: Iterable[str]) -> list[Any]:
    given = run.parameters
    asynchronous = bool(given.get("model.requests"))
    model = None
    figures = ["", "", ""]
    if result and run.status == "ok":
        model = result.model
        figures = _figures(result, asynchronous=asynchronous)
    batch = result.workload["reader"]["batch_size"] if result else given.get("reader.batch_size", 1)
    settings = {"Device": given.get("dli.device") or (model.device if model else "Undefined").upper()}
    settings |= {title: given[key] for key, title in _PARAMETER_TITLES.items() if given.get(key)}
    settings |= {re.sub(r"[\W_]+", " ", key).capitalize(): given[key] for key in varied if key in given}
    machine = [f"Host: {given[HOST_KEY]}"] if HOST_KEY in given else []
    if result and result.system:
        machine.append(_infrastructure(result.system[0]))
    names = (given.get("dli.model"), given.get("model.name"), model and model.name, given.get("exp.model"))
    return [
        "Success" if run.status == "ok" else "Failed",
        given.get("dli.task"),
        next(filter(None, names), "Undefined"),
        given.get("dli.dataset"),
        given.get("dli.source_framework"),
        given.get("dli.framework", model and model.framework),
        "x".join(map(str, (batch, *model.input_shape))) if model else "Undefined",
        given.get("dli.precision", model and model.precision),
        batch,
        "Async" if asynchronous else "Sync",
        ", ".join(f"{name}: {value}" for name, value in settings.items()),
        ", ".join(machine) or "Undefined",
        *figures,
    ]
