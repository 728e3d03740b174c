"""DLI's XML tests, read as experiments, and its table of results."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from dlio.errors import UsageError
from dlio.models import zoo
from dlio.study.safe_xml import parse_xml

Document = dict[str, Any]

_FRAMEWORKS = {"openvinodldt": "openvino", "openvino": "openvino", "pytorch": "pytorch", "tensorflow": "tensorflow"}
_FRAMEWORKS |= {"onnxruntime": "onnxruntime", "onnxruntimepython": "onnxruntime"}
_LABELS = {
    "Model/Task": "dli.task",
    "Model/Name": "dli.model",
    "Model/Precision": "dli.precision",
    "Model/SourceFramework": "dli.source_framework",
    "Dataset/Name": "dli.dataset",
    "Dataset/Path": "dli.dataset_path",
    "InferenceFramework": "dli.framework",
}
_KEYS = {  # a later tag overrides an earlier one
    "BatchSize": "reader.batch_size",
    "IterationCount": "train.total_training_steps",
    "ThreadCount": "model.threads",
    "IntraOpThreads": "model.threads",
    "IntraOpParallelismThreads": "model.threads",
    "InterOpParallelismThreads": "runtime.env.TF_NUM_INTEROP_THREADS",
    "KmpAffinity": "runtime.env.KMP_AFFINITY",
    "InterThreadCount": "model.streams",
    "StreamCount": "model.streams",
    "ExecutionProviders": "model.provider",
}
_XLA = {"runtime.env.TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}
_COLUMNS = (
    "Status;Task type;Topology name;Dataset;Framework;Inference Framework;Input blob sizes;Precision;Batch size;Mode;"
    "Parameters;Infrastructure;Average time of single pass (s);Latency;FPS"
)
_IN_THE_TABLE = {
    "train.total_training_steps": "Iteration count",
    "model.requests": "Async request count",
    "model.threads": "Thread count",
    "model.streams": "Stream count",
    "model.provider": "Execution Providers",
}
_WITH_COLUMNS = ("model.name", "framework", "model.precision", "reader.batch_size")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _tags(test: Element) -> dict[str, str]:
    tags: dict[str, str] = {}
    for section in test:
        for tag in section:
            if (text := (tag.text or "").strip()) and text != "None":
                name = f"{section.tag}/{tag.tag}" if section.tag in ("Model", "Dataset") else tag.tag
                if tags.setdefault(name, text) != text:
                    raise ValueError(f"it has two values of {name}")
    return tags


def _model(tags: dict[str, str], name: str) -> str:
    path = tags.pop("Model/ModelPath", "") or tags.pop("Model/Path", "")
    module = tags.pop("Model/Module", "")
    if path:
        inside = [Path(path, name + suffix) for suffix in (".xml", ".onnx")]  # older files name the folder
        if tags.get("Model/WeightsPath") in (path, path.removesuffix(".xml") + ".bin"):
            tags.pop("Model/WeightsPath", None)
        return next((str(file) for file in inside if file.is_file()), path)
    name = re.sub(r"-(pytorch|tf2?|onnx)$", "", name)
    if module.startswith("torchvision"):
        return f"torchvision:{name}"
    return f"{module}:{name}" if module else {_plain(own): own for own in zoo.names()}.get(_plain(name), name)


def _shape(text: str, framework: str) -> list[int]:
    """TensorFlow's tests give a sample's shape, and the others a batch's, as in `data[1,3,224,224]`."""
    sizes = list(map(int, re.findall(r"-?\d+", re.sub(r"^[^\[(]*[\[(]", "", text))))
    return sizes if framework == "tensorflow" and len(sizes) < 4 else sizes[1:]


def _experiment(tags: dict[str, str], notes: list[str]) -> Document:
    """Take from `tags` all that has an effect."""
    for needed in ("InferenceFramework", "Model/Name", "IterationCount"):
        if needed not in tags:
            raise ValueError(f"it has no {needed}")
    keys: Document = {key: tags.pop(tag) for tag, key in (_LABELS | _KEYS).items() if tag in tags}
    keys |= {key: int(value) for key, value in keys.items() if key in _KEYS.values() and value.isdecimal()}
    framework = _FRAMEWORKS.get(_plain(keys["dli.framework"]))
    device = tags.pop("Device", "CPU")
    mode = tags.pop("Mode", "sync").lower()
    minutes = tags.pop("TestTimeLimit", "0")
    if mode not in ("sync", "async"):
        raise ValueError(f"its Mode is {mode}, and should be sync or async")
    if not re.fullmatch(r"\d+\.?\d*", minutes):
        raise ValueError(f"its TestTimeLimit is {minutes}, and should be a number of minutes, such as 1.5")
    keys |= {"dli.device": device, "dli.mode": mode, "sweep.time_limit": float(minutes) * 60}
    gpu = "gpu" if framework == "openvino" else "cuda"
    kind, _, number = device.lower().partition(".")
    ours = {"cpu": "cpu", "npu": "npu", "gpu": gpu, "nvidia_gpu": "cuda", "cuda": "cuda"}.get(kind)
    if not framework or not ours:
        lacking = f"device {device}" if framework else f"framework {keys['dli.framework']}"
        tags.clear()
        return keys | {"exp.status": "skipped", "exp.status_msg": f"dlio has no {lacking}."}
    model = _model(tags, keys["dli.model"])
    precision = keys.get("dli.precision", "FP32").lower().rpartition("-")[2]
    if precision == "fp16" and ours == "cpu" and framework in ("openvino", "onnxruntime"):
        precision = "fp32"
        notes.append("On a CPU an FP16 model computes in float32. To change that, set model.precision.")
    keys |= {"framework": framework, "model.name": model, "model.precision": precision}
    keys |= {"model.device": f"{ours}:{number}" if number else ours, "reader.data_loader": "synthetic"}
    keys |= {"train.compute": "model", "train.phase": "inference"}
    if "InputShape" in tags and model not in zoo.names():
        keys["model.input_shape"] = _shape(tags.pop("InputShape"), framework)
    if mode == "async":
        count = tags.pop("AsyncRequestCount", None) or tags.pop("InferenceRequestsCount", None)
        keys["model.requests"] = count or keys.get("model.streams", 2)
    return keys | (_XLA if tags.pop("UseXLA", "").lower() == "true" else {})


def read_tests(data: bytes, place: str) -> tuple[Document, list[str]]:
    """Return the tests as a sweep, and warnings."""
    experiments = []
    idle = dict[str, None]()
    notes = list[str]()
    for number, test in enumerate(parse_xml(data, place).iter("Test"), 1):
        try:
            keys = _experiment(tags := _tags(test), notes)
        except ValueError as error:
            raise UsageError(f"cannot read test {number} of {place}: {error}.") from None
        experiments.append(keys | {f"dli.{tag.rpartition('/')[2]}": text for tag, text in tags.items()})
        idle |= dict.fromkeys(tags)
    if not experiments:
        raise UsageError(f"{place} has no <Test>. DLI's tests are <Tests><Test>...</Test></Tests>.")
    if any("dli.dataset_path" in one for one in experiments):
        notes.append("DLI times inference on input that is in memory, so the input is synthetic, and Dataset a label.")
    notes += [f"These tags of {place} are only labels: {', '.join(idle)}."] * bool(idle)
    return {"experiments": experiments}, list(dict.fromkeys(notes))


def _infrastructure(host: Document) -> str:
    facts = {
        "CPU": host["cpu"]["model"],
        "CPU family": host["cpu"]["architecture"],
        "GPU": host["gpus"][0]["name"] if host["gpus"] else None,
        "RAM size": f"{host['memory_bytes'] // 1024} kB",
        "OS family": "Linux",
        "OS version": f"Linux-{host['kernel']}",
        "Python version": host["software"]["python"],
    }
    return ", ".join(f"{name}: {value or 'Undefined'}" for name, value in facts.items())


def _row(run: Document, result: Document, varied: Iterable[str]) -> list[Any]:
    given = run["parameters"]
    model = (result.get("model") or {}) if run["status"] == "ok" else {}
    batch = result["workload"]["reader"]["batch_size"] if result else given.get("reader.batch_size", 1)
    settings = {"Device": given.get("dli.device") or str(model.get("device", "Undefined")).upper()}
    settings |= {title: given[key] for key, title in _IN_THE_TABLE.items() if given.get(key)}
    settings |= {re.sub(r"[\W_]+", " ", key).capitalize(): given[key] for key in varied if key in given}
    machine = [f"Host: {given['sweep.host']}"] if "sweep.host" in given else []
    machine += map(_infrastructure, (result.get("system") or [])[:1])
    figures = ["", "", ""]
    if measured := model.get("dli"):
        passes = model["dlbs"]["batch_seconds"] if given.get("model.requests") else model["latency_seconds"]["mean"]
        figures = [f"{passes:.6f}", f"{measured['latency_seconds']:.6f}", f"{measured['fps']:.3f}"]
    elif run["status"] == "ok" and (rate := (result.get("train") or {}).get("samples_per_second")):
        figures[2] = f"{rate:.3f}"
    names = given.get("dli.model"), given.get("model.name"), model.get("name"), given.get("exp.model")
    return [
        "Success" if run["status"] == "ok" else "Failed",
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


def table(runs: Iterable[tuple[Document, Document]], variables: Iterable[str]) -> str:
    """Return the table for pairs of a `run.json` and its result, which is empty where there is none."""
    out = io.StringIO()
    varied = [key for key in variables if key not in (*_WITH_COLUMNS, *_IN_THE_TABLE)]
    rows = [_COLUMNS.split(";"), *(_row(run, result, varied) for run, result in runs)]
    csv.writer(out, delimiter=";", lineterminator="\n").writerows(rows)
    return out.getvalue()
