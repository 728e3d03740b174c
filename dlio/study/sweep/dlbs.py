"""DLBS's parameters: their defaults and types, and the keys of ours that they stand for."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from dlio.errors import UsageError
from dlio.meters.inventory import SOURCES
from dlio.study.sweep.interpolation import ParameterResolver, as_text
from dlio.workload.values import Count, Seconds, Whole, Word

_FRAMEWORKS = {name: name for name in ("tensorflow", "pytorch", "openvino", "onnxruntime")}
_FRAMEWORKS |= {"nvtfcnn": "tensorflow", "nvcnn": "tensorflow", "tensorrt": "onnxruntime"}
_LABELS = "cuda cudnn data_store device_title framework framework_commit framework_title framework_ver model"
_LABELS += " model_title node_id node_nic proj status_msg sys_info"
_ON_GPUS = "'${exp.device_type}' == 'gpu'"

DEFAULTS: dict[str, Any] = {f"exp.{name}": "" for name in _LABELS.split()} | {
    "exp.status": "ok",
    "exp.id": "$(uuid.uuid4().replace('-', ''))$",
    "exp.rerun": False,
    "exp.ignore_past_errors": False,
    "exp.log_file": "$('${exp.gpus}'.replace(',', '.'))$_$(os.path.basename('${exp.model}'))$"
    "_${exp.effective_batch}.log",
    "exp.framework_family": "$('caffe' if '${exp.framework}'.endswith('_caffe') else '${exp.framework}')$",
    "exp.phase": "$('inference' if '${exp.framework}' in ('openvino', 'onnxruntime', 'tensorrt') else 'training')$",
    "exp.num_batches": 100,
    "exp.num_warmup_batches": 1,
    "exp.replica_batch": 16,
    "exp.effective_batch": "$(${exp.replica_batch} * ${exp.num_replicas})$",
    "exp.dtype": "float32",
    "exp.use_tensor_core": True,
    "exp.data_dir": "${${exp.framework}.data_dir}",
    "exp.data": "$('real' if '${exp.data_dir}' else 'synthetic')$",
    "exp.gpus": "$('' if '${exp.framework}' == 'openvino' else '0')$",
    "exp.device_type": "$('gpu' if ${exp.num_gpus} else 'cpu')$",
    "exp.num_nodes": 1,
    "exp.num_local_gpus": "$(len('${exp.gpus}'.replace(':', ' ').replace(',', ' ').split()))$",
    "exp.num_gpus": "$(${exp.num_local_gpus} * ${exp.num_nodes})$",
    "exp.num_local_replicas": f"$(len('${{exp.gpus}}'.replace(',', ' ').split()) if {_ON_GPUS} else 1)$",
    "exp.num_replicas": "$(${exp.num_local_replicas} * ${exp.num_nodes})$",
    "exp.docker": True,
    "exp.docker_launcher": f"$('nvidia-docker' if {_ON_GPUS} else 'docker')$",
    "exp.docker_image": "${${exp.framework}.docker_image}",
    "exp.docker_args": "--rm",
    "monitor.frequency": 0,
    "monitor.launcher": "${DLBS_ROOT}/scripts/resource_monitor.sh",
    "monitor.pid_folder": "/dev/shm/monitor",
    "monitor.backend_pid_folder": "$('/workspace/tmp' if ${exp.docker} else '${monitor.pid_folder}')$",
    "monitor.timeseries": "time:str:1,mem_virt:float:2,mem_res:float:3,mem_shrd:float:4,cpu:float:5,mem:float:6,"
    "power:float:7,gpus:float:8:",
    "runtime.launcher": "",
    "runtime.cuda_cache": "/dev/shm/dlbs",
    "runtime.visible_gpus": "$(','.join('${exp.gpus}'.replace(':', ' ').split()))$",
    "runtime.EXPORT_CUDA_VISIBLE_DEVICES": "CUDA_VISIBLE_DEVICES=${runtime.visible_gpus}",
    "runtime.EXPORT_CUDA_CACHE_PATH": "CUDA_CACHE_PATH=$('/workspace/cuda_cache' "
    "if ${exp.docker} and '${runtime.cuda_cache}' else '${runtime.cuda_cache}')$",
}
# What else DLBS defines that its users' files refer to. The environment comes first.
_UNLISTED = {"DLBS_ROOT": ".", "CUDA_CACHE_PATH": "", "http_proxy": "", "https_proxy": "", "caffe2.rank": 0}
_UNLISTED |= {"pytorch.distributed_rank": 0, "caffe.fork": "$('${exp.framework}'.split('_')[0])$"}
# Parameters that are a key of ours under another name. Where the key is set, it is their default.
_KEYS = {
    "exp.model": "model.name",
    "exp.phase": "train.phase",
    "exp.num_batches": "train.total_training_steps",
    "exp.num_warmup_batches": "train.warmup_steps",
    "exp.replica_batch": "reader.batch_size",
    "exp.dtype": "model.precision",
    "exp.use_tensor_core": "model.tensor_cores",
    "exp.data_dir": "dataset.data_folder",
    "exp.num_replicas": "launch.ranks",
}
_OF_ONE_FRAMEWORK = {
    "pytorch.num_loader_threads": "reader.read_threads",
    "tensorflow.num_intra_threads": "model.threads",
}
# Any of these makes an experiment one of DLBS's. The others serve every sweep.
_OF_A_STEP = {*_KEYS, "exp.framework", "exp.framework_family", "exp.gpus", "exp.device_type", "exp.data"}
_OF_A_STEP |= {"exp.effective_batch", "exp.num_local_replicas", "exp.num_nodes"}


def _matching(pattern: str, wanted: str) -> Any:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should {wanted}")
        return value

    return Annotated[str, BeforeValidator(as_text), AfterValidator(check)]


_SERIES = r"\w+:(str|int|float|bool):\d{1,3}(:\d{0,3})?"
_SOURCES = "|".join(SOURCES)
TYPES: dict[str, Any] = dict.fromkeys(DEFAULTS, str) | {
    **dict.fromkeys(("exp.docker", "exp.use_tensor_core", "exp.ignore_past_errors"), bool),
    **dict.fromkeys(("exp.num_batches", "exp.replica_batch", "exp.effective_batch", "exp.num_nodes"), Count),
    **dict.fromkeys(("exp.num_replicas", "exp.num_local_replicas"), Count),
    **dict.fromkeys(("exp.num_warmup_batches", "exp.num_gpus", "exp.num_local_gpus"), Whole),
    "exp.status": Literal["ok", "", "enabled", "disabled", "inactive", "simulate", "skipped"],
    "exp.rerun": bool | Literal["never", "always", "onfail"],
    "exp.phase": Annotated[Literal["training", "inference"], Word],
    "exp.device_type": Annotated[Literal["cpu", "gpu"], Word],
    "exp.data": _matching(r"(?i)synthetic|real.*", "be synthetic or real"),
    "exp.gpus": _matching(r"(\d+([:, ] ?\d+)*)?", 'list GPUs, as "0,1" does, or be "" for the CPU'),
    "exp.sys_info": _matching(rf"(({_SOURCES})(, ?|$))*", f"list some of {', '.join(SOURCES)}"),
    "monitor.frequency": Seconds,
    "monitor.timeseries": _matching(rf"({_SERIES}(,|$))*", "list name:type:index, as cpu:float:5,gpus:float:8: does"),
}


def is_dlbs(written: Mapping[str, Any]) -> bool:
    return not _OF_A_STEP.isdisjoint(written)


def is_known(name: str) -> bool:
    return (
        name in {*DEFAULTS, *_OF_ONE_FRAMEWORK, "runtime.python"}
        or name.startswith("runtime.env.")
        or name.endswith((".docker_image", ".data_dir"))
    )


def default(name: str, written: Mapping[str, Any]) -> Any:
    """Return the value of a name that is not written, or raise KeyError."""
    if _KEYS.get(name) in written:
        return f"${{{_KEYS[name]}}}"
    if name == "exp.replica_batch" and "exp.replica_batch" not in str(written.get("exp.effective_batch", name)):
        return "$(${exp.effective_batch} // ${exp.num_replicas})$"  # strong scaling
    if name == "exp.data" and written.get("workload"):
        return "real"
    if name in ("exp.docker", "exp.gpus") and not is_dlbs(written):
        return False if name == "exp.docker" else ""
    if name == "exp.docker" and "launch.container" in written:
        return False
    if name in _UNLISTED and name not in os.environ:
        return _UNLISTED[name]
    return "" if name.endswith((".docker_image", ".data_dir")) and name not in DEFAULTS else DEFAULTS[name]


def obstacle(names: ParameterResolver) -> str | None:
    """Return why dlio cannot run an experiment of DLBS's."""
    if (family := names["exp.framework_family"]) and family.lower() not in _FRAMEWORKS:
        return f"dlio has no framework {family}. It runs {', '.join(_FRAMEWORKS)}."
    if ":" in names["exp.gpus"] and names["exp.device_type"] == "gpu":
        return "a replica runs on one GPU, and exp.gpus gives it several."
    return None


def _step_keys(names: ParameterResolver, written: Mapping[str, Any]) -> dict[str, Any]:
    family = names["exp.framework_family"].lower()
    real = names["exp.data"].lower() != "synthetic"
    if names["exp.effective_batch"] != names["exp.replica_batch"] * names["exp.num_replicas"]:
        raise UsageError(
            f"exp.effective_batch={names['exp.effective_batch']} is not exp.replica_batch={names['exp.replica_batch']} "
            f"times exp.num_replicas={names['exp.num_replicas']}. Set one of the two batches, and let the other follow."
        )
    for name, key in _KEYS.items():
        if name in written and key in written and str(names[name]) != str(names[key]):
            raise UsageError(f"{name} and {key} are one setting, and have two values. Remove one.")
    keys = {key: names[name] for name, key in _KEYS.items() if names[name] != ""}
    keys |= {"train.compute": "model", "model.device": "cuda" if names["exp.device_type"] == "gpu" else "cpu"}
    keys["model.precision"] = {"float": "float32"}.get(names["exp.dtype"], names["exp.dtype"])
    keys |= {"framework": _FRAMEWORKS[family]} if family else {}
    keys |= {"model.provider": "tensorrt"} if family == "tensorrt" else {}
    keys |= {} if real else {"reader.data_loader": "synthetic"}
    for name, key in _OF_ONE_FRAMEWORK.items():
        if name in written and name.startswith(f"{family}.") and names[name]:
            keys[key] = names[name]
    return keys


def own_keys(names: ParameterResolver, written: Mapping[str, Any]) -> dict[str, Any]:
    """Return the workload keys and the `launch` keys that DLBS's parameters ask for."""
    keys = _step_keys(names, written) if is_dlbs(written) else {}
    if names["runtime.launcher"]:
        keys["launch.prefix"] = names["runtime.launcher"]
    if "runtime.python" in written:
        keys["launch.python"] = names["runtime.python"]
    if (nodes := names["exp.num_nodes"]) > 1 and "launch.launcher" in written and names["launch.launcher"] == "srun":
        keys["launch.launcher_args"] = f"--nodes={nodes}"
    if names["exp.docker"] and names["exp.docker_image"]:
        engine, *arguments = names["exp.docker_launcher"].split() or ["docker"]
        words = [word for word in (*arguments, *names["exp.docker_args"].split(" ")) if word not in ("run", "--rm")]
        keys |= {"launch.container": engine, "launch.image": names["exp.docker_image"]}
        keys |= {"launch.container_args": " ".join(words), "launch.gpus": names["exp.device_type"] == "gpu"}
    return keys


def environment(names: ParameterResolver, written: Mapping[str, Any]) -> dict[str, str]:
    """Return what to add to a run's environment."""
    found = {}
    if is_dlbs(written) and names["exp.device_type"] == "gpu":
        found["CUDA_VISIBLE_DEVICES"] = names["runtime.visible_gpus"]
        if names["runtime.cuda_cache"]:
            found["CUDA_CACHE_PATH"] = names["runtime.cuda_cache"]
    own = [name for name in written if name.startswith("runtime.env.")]
    return found | {name.removeprefix("runtime.env."): as_text(names[name]) for name in own}
