"""The `__key__=value` lines of a run's log, which DLBS's tools read."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from dlio.redaction import redact

Document = dict[str, Any]

_CASTS: dict[str, Callable[[Any], Any]]
_CASTS = {"str": str, "int": lambda value: round(float(value)), "float": float, "bool": bool}
_IN_KIB = ("process_virtual_bytes", "process_resident_bytes", "process_shared_bytes")


def lines(values: Mapping[str, Any]) -> str:
    return "".join(f"__{name}__={json.dumps(value)}\n" for name, value in redact(dict(values)).items())


def stamp(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d:%H:%M:%S:%f")[:-3]


def _samples(host: Document, memory_bytes: int) -> Iterator[list[Any]]:
    """Yield the columns of DLBS's monitor: pid, time, three sizes, CPU and memory in percent, power, each GPU's."""
    started = datetime.fromisoformat(host["started"])
    for place, seconds in enumerate(host["seconds"]):
        series = [*(host[name] for name in (*_IN_KIB, "process_cpu_percent")), None]
        series += [gpu["power_watts"] for gpu in host["gpus"] or ()] or [None]
        virtual, resident, shared, cpu, *power = (values and values[place] for values in series)
        sizes = (size and size // 1024 for size in (virtual, resident, shared))
        share = resident and round(100 * resident / memory_bytes, 1)
        yield [None, stamp(started + timedelta(seconds=seconds)), *sizes, cpu, share, *power]


def _use(result: Document, timeseries: str) -> Document:
    """As in DLBS, what was not measured is -1."""
    measured = _samples(result["monitor"][0], result["system"][0]["memory_bytes"])
    samples = [[-1 if value is None else value for value in sample] for sample in measured]
    found = {}
    for name, kind, index, *count in (field.split(":") for field in timeseries.split(",") if field):
        first = int(index)
        columns = slice(first, first + int(count[0] or 1000) if count else first + 1)
        cast = _CASTS["str" if first == 1 else kind]
        picked = [[cast(value) for value in sample[columns] or [-1]] for sample in samples]
        found[f"results.use.{name}"] = picked if count else [values[0] for values in picked]
    return found


def outcome(run: Document, result: Document, timeseries: str) -> Document:
    """Return the end of a log. Its time and its id come last, so a log that is cut short lacks them."""
    given = run["parameters"]
    model = result.get("model") or {}
    train = result.get("train") or {}
    found = {"results.end_time": stamp(datetime.now())} | (_use(result, timeseries) if result.get("monitor") else {})
    learnt = {
        "exp.model_title": given.get("exp.model"),
        "exp.framework_title": given.get("exp.framework"),
        "exp.framework_ver": model.get("framework_version"),
        "exp.device_title": model.get("device_name"),
    }
    found |= {name: value for name, value in learnt.items() if value and not given.get(name)}
    found |= {"exp.status": run["status"].replace("failed", "failure"), "exp.status_msg": run["message"] or ""}
    if run["status"] == "ok" and (rate := train.get("samples_per_second")):
        if model.get("dlbs"):
            found["results.time_data"] = [seconds * 1000 for seconds in model["dlbs"]["step_seconds"]]
        batch = result["workload"]["reader"]["batch_size"] * result["accelerators"]
        found |= {"results.throughput": rate, "results.time": 1000 * batch / rate}
    return found | {"sweep.id": run["id"]}
