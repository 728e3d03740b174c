"""Writes a run's log so that DLBS's tools can read it, and recognises a finished run by its log."""

import os
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from dlio.compat.dlbs.log_lines import format_lines, parameters_in
from dlio.compat.dlbs.sys_info import inventory
from dlio.results.models.run import RunResult
from dlio.results.models.system import HostMonitor
from dlio.study.sweep.documents import StoredRun
from dlio.study.sweep.experiment import Experiment
from dlio.workload import Parameters

# A log that DLBS wrote stands for an experiment only if it agrees on these, even where they are left at their defaults.
_COMPARED = [f"exp.{name}" for name in ("phase", "dtype", "gpus", "data", "replica_batch", "num_batches")]
_CASTS: dict[str, Callable[[Any], Any]] = {
    "str": str,
    "int": lambda value: round(float(value)),
    "float": float,
    "bool": bool,
}


def _timestamp(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d:%H:%M:%S:%f")[:-3]


def _samples(host: HostMonitor, memory_bytes: int) -> Iterator[list[Any]]:
    """Yield the columns of DLBS's monitor: pid, time, three sizes, CPU and memory in percent, power, each GPU's."""
    started = datetime.fromisoformat(host.started)
    series = [host.process_virtual_bytes, host.process_resident_bytes, host.process_shared_bytes]
    series += [host.process_cpu_percent, None]  # dlio does not measure the whole host's power.
    series += [gpu.power_watts for gpu in host.gpus or ()] or [None]
    for index, seconds in enumerate(host.seconds or ()):
        virtual, resident, shared, cpu, *power = (values[index] if values else None for values in series)
        sizes = (size and size // 1024 for size in (virtual, resident, shared))
        share = resident and round(100 * resident / memory_bytes, 1)
        yield [None, _timestamp(started + timedelta(seconds=seconds or 0)), *sizes, cpu, share, *power]


def _resource_use(host: HostMonitor, memory_bytes: int, timeseries: str) -> Parameters:
    """Return the `results.use.*` series that `timeseries` picks. As in DLBS, what was not measured is -1."""
    measured = _samples(host, memory_bytes)
    samples = [[-1 if value is None else value for value in sample] for sample in measured]
    found = {}
    for name, kind, index, *count in (field.split(":") for field in timeseries.split(",") if field):
        first = int(index)
        columns = slice(first, first + int(count[0] or 1000) if count else first + 1)
        cast = _CASTS["str" if first == 1 else kind]
        picked = [[cast(value) for value in sample[columns] or [-1]] for sample in samples]
        found[f"results.use.{name}"] = picked if count else [values[0] for values in picked]
    return found


def _outcome(run: StoredRun, result: RunResult | None, timeseries: str) -> Parameters:
    """Return the values at the end of a log. The time and the id come last, so a log that is cut short lacks them."""
    given = run.parameters
    model = result.model if result else None
    found: Parameters = {"results.end_time": _timestamp(datetime.now())}
    if result and result.monitor:
        found |= _resource_use(result.monitor[0], result.system[0].memory_bytes, timeseries)
    measured = {
        "exp.model_title": given.get("exp.model"),
        "exp.framework_title": (model and model.framework_build) or given.get("exp.framework"),
        "exp.framework_ver": model and model.framework_version,
        "exp.device_title": model and model.device_name,
    }
    found |= {name: value for name, value in measured.items() if value and not given.get(name)}
    found |= {"exp.status": run.status.replace("failed", "failure"), "exp.status_msg": run.message or ""}
    if run.status == "ok" and result and result.train and (rate := result.train.samples_per_second):
        if model and model.dlbs:
            found["results.time_data"] = [seconds * 1000 for seconds in model.dlbs.step_seconds]
        batch = result.workload["reader"]["batch_size"] * result.accelerators
        found |= {"results.throughput": rate, "results.time": 1000 * batch / rate}
    return found | {"sweep.id": run.id}


def _logged(path: Path) -> Parameters:
    return parameters_in(path)[0] if os.path.isfile(path) else {}


class DlbsLog:
    """The `LogFormat` that puts DLBS's `__key__=JSON` lines around a run's output."""

    def __init__(self) -> None:
        self._inventory = cache(inventory)  # the host is described once, and not for each run

    def header(self, experiment: Experiment) -> tuple[str, list[str]]:
        hardware, warnings = self._inventory("" if experiment.status else experiment.setting("exp.sys_info"))
        values = experiment.parameters | hardware | {"results.start_time": _timestamp(datetime.now())}
        return format_lines(values), list(warnings)

    def footer(self, experiment: Experiment, run: StoredRun, result: RunResult | None) -> str:
        return "\n" + format_lines(_outcome(run, result, experiment.setting("monitor.timeseries")))

    def mismatches(self, experiment: Experiment, result: RunResult) -> list[str]:
        steps = experiment.parameters.get("exp.num_batches", 0)
        taken = result.train.steps if result.train else 0
        nodes = experiment.parameters.get("exp.num_nodes", 1)
        hosts = result.hosts
        warnings = []
        if taken < steps:
            warnings.append(f"exp.num_batches is {steps}, and the dataset ended after {taken}. Raise train.epochs.")
        if nodes not in (1, hosts):
            warnings.append(f"exp.num_nodes is {nodes}, and it ran on {hosts}. Name the hosts in launch.launcher_args.")
        return warnings

    def run_id(self, path: Path) -> str | None:
        return _logged(path).get("sweep.id")

    def shows_success(self, experiment: Experiment, path: Path) -> bool:
        found = _logged(path)
        if "results.time" not in found:
            return False
        if "sweep.id" in found:  # dlio wrote it
            return bool(found["sweep.id"] == experiment.id)
        if not isinstance(found["results.time"], int | float) or not found["results.time"] > 0:
            return False
        wanted = {name: experiment.setting(name) for name in _COMPARED} | experiment.identifying
        # An `exp.*` parameter that the log lacks is taken to agree. Any other name is dlio's, and must be there.
        logged = {name: value for name, value in wanted.items() if name.startswith("exp.")} | found
        return all(str(logged.get(name)) == str(wanted[name]) for name in wanted if name != "exp.log_file")
