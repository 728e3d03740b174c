"""Reads DLI's XML file of tests as a sweep's experiments."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from dlio.compat.dli.safe_xml import parse_xml
from dlio.errors import UsageError
from dlio.models import zoo
from dlio.workload import Parameters

_FRAMEWORKS = {"openvinodldt": "openvino", "openvino": "openvino", "pytorch": "pytorch", "tensorflow": "tensorflow"}
_FRAMEWORKS |= {"onnxruntime": "onnxruntime", "onnxruntimepython": "onnxruntime", "caffe": "caffe", "mxnet": "mxnet"}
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
_SUFFIXES = {"caffe": (".prototxt",), "mxnet": ("-symbol.json",)}
_XLA = {"runtime.env.TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"}


def _letters_and_digits(name: str) -> str:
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


def _model(tags: dict[str, str], name: str, framework: str) -> str:
    """Return the `model.name` that a test means, and remove the tags that say so."""
    path = tags.pop("Model/ModelPath", "") or tags.pop("Model/Path", "")
    module = tags.pop("Model/Module", "")
    if path:
        # Older files name the folder.
        inside = [Path(path, name + suffix) for suffix in _SUFFIXES.get(framework, (".xml", ".onnx"))]
        if tags.get("Model/WeightsPath") in (path, path.removesuffix(".xml") + ".bin"):
            tags.pop("Model/WeightsPath", None)
        return next((str(file) for file in inside if file.is_file()), path)
    if framework == "mxnet":  # DLI takes it from Gluon's model zoo
        return f"gluon:{name}"
    name = re.sub(r"-(pytorch|tf2?|onnx|caffe)$", "", name)
    if module.startswith("torchvision"):
        return f"torchvision:{name}"
    if module:
        return f"{module}:{name}"
    built_in = {_letters_and_digits(own): own for own in zoo.names()}
    return built_in.get(_letters_and_digits(name), name)


def _shape(text: str, framework: str) -> list[int]:
    """TensorFlow's tests give a sample's shape, and the others a batch's, as in `data[1,3,224,224]`."""
    sizes = list(map(int, re.findall(r"-?\d+", re.sub(r"^[^\[(]*[\[(]", "", text))))
    return sizes if framework == "tensorflow" and len(sizes) < 4 else sizes[1:]


def _experiment(tags: dict[str, str], warnings: list[str]) -> Parameters:
    """Return a test's parameters. The tags that have an effect are removed from `tags`, and the rest are labels."""
    for needed in ("InferenceFramework", "Model/Name", "IterationCount"):
        if needed not in tags:
            raise ValueError(f"it has no {needed}")
    keys: Parameters = {key: tags.pop(tag) for tag, key in (_LABELS | _KEYS).items() if tag in tags}
    keys |= {key: int(value) for key, value in keys.items() if key in _KEYS.values() and value.isdecimal()}
    framework = _FRAMEWORKS.get(_letters_and_digits(keys["dli.framework"]))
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
    own_device = {"cpu": "cpu", "npu": "npu", "gpu": gpu, "nvidia_gpu": "cuda", "cuda": "cuda"}.get(kind)
    if not framework or not own_device:
        lacking = f"device {device}" if framework else f"framework {keys['dli.framework']}"
        tags.clear()
        return keys | {"exp.status": "skipped", "exp.status_msg": f"dlio has no {lacking}."}
    model = _model(tags, keys["dli.model"], framework)
    if framework in _SUFFIXES and "Model/WeightsPath" in tags:
        keys["model.weights"] = tags.pop("Model/WeightsPath")
    precision = keys.get("dli.precision", "FP32").lower().rpartition("-")[2]
    if framework == "mxnet" and tags.pop("Quantization", "").lower() == "true":
        precision = "int8"
    if precision == "fp16" and own_device == "cpu" and framework in ("openvino", "onnxruntime"):
        precision = "fp32"
        warnings.append("On a CPU an FP16 model computes in float32. To change that, set model.precision.")
    keys |= {"framework": framework, "model.name": model, "model.precision": precision}
    keys |= {"model.device": f"{own_device}:{number}" if number else own_device, "reader.data_loader": "synthetic"}
    keys |= {"train.compute": "model", "train.phase": "inference"}
    if "InputShape" in tags and model not in zoo.names():
        keys["model.input_shape"] = _shape(tags.pop("InputShape"), framework)
    if mode == "async":
        count = tags.pop("AsyncRequestCount", None) or tags.pop("InferenceRequestsCount", None)
        keys["model.requests"] = count or keys.get("model.streams", 2)
    return keys | (_XLA if tags.pop("UseXLA", "").lower() == "true" else {})


def read_tests(xml: str, place: str) -> tuple[Parameters, list[str]]:
    """Return the tests as a sweep, and warnings."""
    experiments = []
    unused = dict[str, None]()
    warnings = list[str]()
    for number, test in enumerate(parse_xml(xml, place).iter("Test"), 1):
        try:
            tags = _tags(test)
            keys = _experiment(tags, warnings)
        except ValueError as error:
            raise UsageError(f"cannot read test {number} of {place}: {error}.") from None
        experiments.append(keys | {f"dli.{tag.rpartition('/')[2]}": text for tag, text in tags.items()})
        unused |= dict.fromkeys(tags)
    if not experiments:
        raise UsageError(f"{place} has no <Test>. DLI's tests are <Tests><Test>...</Test></Tests>.")
    if any("dli.dataset_path" in experiment for experiment in experiments):
        warnings.append(
            "DLI times inference on input that is in memory, so the input is synthetic, and Dataset a label."
        )
    if unused:
        warnings.append(f"These tags of {place} are only labels: {', '.join(unused)}.")
    return {"experiments": experiments}, list(dict.fromkeys(warnings))
