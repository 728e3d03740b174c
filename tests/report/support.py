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
