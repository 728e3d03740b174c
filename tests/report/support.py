"""Files as each tool leaves them, and `dlio report` in this process."""

import copy
import io
import json
from pathlib import Path

from dlio.cli import report as command
from dlio.cli.terminal import Terminal
from dlio.cluster import Cluster

DLI_HEADING = (
    "Status;Task type;Topology name;Dataset;Framework;Inference Framework;Input blob sizes;Precision;Batch size;Mode;"
    "Parameters;Infrastructure;Average time of single pass (s);Latency;FPS"
)


def report(*words):
    """Return what it prints."""
    out = io.StringIO()
    command.main(list(map(str, words)), Terminal(Cluster(), as_json="--json" in words, out=out))
    return out.getvalue()


def reported(*words):
    return json.loads(report(*words, "--json"))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
    return path


def dlbs_log(path, milliseconds, model="Net", batch=4, gpus=1, **others):
    keys = {"model_title": model, "device_type": "gpu", "replica_batch": batch, "effective_batch": batch * gpus}
    keys |= {"id": str(path), "log_file": str(path), "gpus": ",".join(map(str, range(gpus))), "num_gpus": gpus}
    lines = {f"exp.{name}": value for name, value in keys.items()} | {"exp.framework": "mxnet"} | others
    if milliseconds:
        lines |= {"results.time": milliseconds, "results.throughput": 1000 * batch * gpus / milliseconds}
    return write(path, "a framework's words\n" + "".join(f"__{k}__={json.dumps(v)}\n" for k, v in lines.items()))


def dli_row(model="net", batch=1, device="CPU", figures="0.012;0.012;86.665", status="Success"):
    parameters = f"Device: {device}, Iteration count: 10"
    machine = "CPU: Chip, Inc. 3, RAM size: 8 kB"
    return f"{status};Task;{model};Set;Caffe;OpenVINO DLDT;1x3;FP32;{batch};Sync;{parameters};{machine};{figures}"


def changed(result, fields):
    """Return a copy of a result with other values at dotted paths."""
    result = copy.deepcopy(result)
    for path, value in fields.items():
        *above, name = path.split(".")
        place = result
        for part in above:
            place = place[part]
        place[name] = value
    return result


def with_ranks(result, count):
    ranks = [
        result["per_rank"][0] | {"rank": n, "stall_seconds": n % 7 / 100, "host": f"n{n // 8}"} for n in range(count)
    ]
    return result | {"per_rank": ranks, "ranks": count, "accelerators": count, "hosts": -(-count // 8)}


def search(result, name, *, accelerators=None, users=None):
    """Return a `capacity.json` of 8 hosts with GPUs, with the workload of a run's result."""
    gpu = {"name": "NVIDIA H100", "memory_bytes": 80 << 30, "power_limit_watts": 700, "driver": "570"}
    mount = {"file_system": "nfs4", "options": ["vers=4.2", "nconnect=16"]}
    host = result["system"][0] | {"hosts": [f"n{n}" for n in range(8)], "gpus": [gpu] * 8, "data": mount}
    keys = {"model.name": name, "output.labels": {"firmware": "4.10"}, "kv_cache.first_token_target": 1}
    found = {"schema": 1, "started": result["started"], "ranks": 8, "hosts": 8, "system": [host]}
    found |= {"workload": changed(result["workload"], keys), "warnings": ["Mind the gap."]}
    found |= {"bound": "storage", "lower_bound": False, "confirmed": True, "text": "It was slow."}
    trial = {"seconds": 5, "bound": None, "text": None, "warnings": []}
    if users is not None:
        rates = {"read_bytes_per_second": 1e9, "write_bytes_per_second": 1e8}
        trial |= rates | {
            "long": True,
            "prefill_p99_seconds": 0.1,
            "requests": 900,
            "hit_percent": 80,
            "blocks_evicted": 0,
        }
        trials = [
            trial | {"users": count, "first_token_p99_seconds": seconds, "target_met": seconds < 1}
            for count, seconds in ((2 * users, 1.5), (users, 0.5))
        ]
        return found | rates | {"users": users, "trials": trials}
    rates = {"needed_bytes_per_second": 2e10, "reached_bytes_per_second": 1.9e10}
    trial |= rates | dict.fromkeys(("samples", "steps", "epochs", "queue_samples"), 1)
    trial |= {"fresh": True, "cached_percent": 0, "from_memory": False, "settings": {}}
    tried = ((8, 99, False), (32, 70, False), (24, 95, True), (24, 97, False))
    trials = [trial | {"accelerators": n, "au_percent": au, "long": long, "fed": au > 90} for n, au, long in tried]
    return found | rates | {"accelerators": accelerators, "trials": trials}


def mix(result):
    """Return a `mix.json` of two tenants that both ran as `result` did."""
    figure = {"key": "train.samples_per_second", "alone": 200, "together": 150, "slowdown_percent": 25}
    tenant = {"ranks": 1, "throughputs": [figure], "alone": result, "together": result}
    tenants = [tenant | {"name": name} for name in ("serve", "save")]
    head = {"schema": 1, "status": "ok", "started": result["started"], "duration_seconds": 1}
    return head | {"tenants": tenants, "warnings": ["The cores were busy."]}
