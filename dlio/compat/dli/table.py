"""Writes a sweep's runs as DLI's table of results."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from dlio.report.record import Document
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

    def text(self, runs: Iterable[tuple[StoredRun, Document]], variables: Iterable[str]) -> str:
        out = io.StringIO()
        varied = [key for key in variables if key not in (*_WITH_COLUMNS, *_PARAMETER_TITLES)]
        rows = [_COLUMNS.split(";"), *(_row(run, result, varied) for run, result in runs)]
        csv.writer(out, delimiter=";", lineterminator="\n").writerows(rows)
        return out.getvalue()


def _infrastructure(host: Document) -> str:
    fields = {
        "CPU": host["cpu"]["model"],
        "CPU family": host["cpu"]["architecture"],
        "GPU": host["gpus"][0]["name"] if host["gpus"] else None,
        "RAM size": f"{host['memory_bytes'] // 1024} kB",
        "OS family": "Linux",
        "OS version": f"Linux-{host['kernel']}",
        "Python version": host["software"]["python"],
    }
    return ", ".join(f"{name}: {value or 'Undefined'}" for name, value in fields.items())


def _row(run: StoredRun, result: Document, varied: Iterable[str]) -> list[Any]:
    given = run.parameters
    model = (result.get("model") or {}) if run.status == "ok" else {}
    batch = result["workload"]["reader"]["batch_size"] if result else given.get("reader.batch_size", 1)
    settings = {"Device": given.get("dli.device") or str(model.get("device", "Undefined")).upper()}
    settings |= {title: given[key] for key, title in _PARAMETER_TITLES.items() if given.get(key)}
    settings |= {re.sub(r"[\W_]+", " ", key).capitalize(): given[key] for key in varied if key in given}
    machine = [f"Host: {given[HOST_KEY]}"] if HOST_KEY in given else []
    machine += map(_infrastructure, (result.get("system") or [])[:1])
    figures = ["", "", ""]
    if measured := model.get("dli"):
        passes = model["dlbs"]["batch_seconds"] if given.get("model.requests") else model["latency_seconds"]["mean"]
        figures = [f"{passes:.6f}", f"{measured['latency_seconds']:.6f}", f"{measured['fps']:.3f}"]
    elif run.status == "ok" and (rate := (result.get("train") or {}).get("samples_per_second")):
        figures[2] = f"{rate:.3f}"
    names = given.get("dli.model"), given.get("model.name"), model.get("name"), given.get("exp.model")
    return [
        "Success" if run.status == "ok" else "Failed",
        given.get("dli.task"),
        next(filter(None, names), "Undefined"),
        given.get("dli.dataset"),
        given.get("dli.source_framework"),
        given.get("dli.framework", model.get("framework")),
        "x".join(map(str, (batch, *model["input_shape"]))) if model else "Undefined",
        given.get("dli.precision", model.get("precision")),
        batch,
        "Async" if given.get("model.requests") else "Sync",
        ", ".join(f"{name}: {value}" for name, value in settings.items()),
        ", ".join(machine) or "Undefined",
        *figures,
    ]
