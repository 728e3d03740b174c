"""DLBS's parameters: their defaults and types, and the keys of ours that they stand for."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from dlio.compat.dlbs.sys_info import SOURCES
from dlio.errors import UsageError
from dlio.study.sweep.experiment import RunPolicy
from dlio.study.sweep.interpolation import ParameterResolver, as_text
from dlio.workload import Parameters
from dlio.workload.json_schema import Schema
from dlio.workload.validation import After, Before
from dlio.workload.values import Count, Seconds, Whole, Word

_FRAMEWORKS = {name: name for name in ("tensorflow", "pytorch", "openvino", "onnxruntime", "tensorrt")}
_FRAMEWORKS |= {name: name for name in ("mxnet", "caffe", "caffe2")}
_FRAMEWORKS |= {"nvtfcnn": "tensorflow", "nvcnn": "tensorflow"}
_LABELS = "cuda cudnn data_store device_title framework framework_commit framework_title framework_ver model"
_LABELS += " model_title node_id node_nic proj status_msg sys_info"
_DECLARATION_FIELDS = {"val", "type", "desc", "val_domain", "val_regex", "val_regexp"}
_NO_IMAGE = "exp.docker is true, and exp.docker_image names no image. Name one, or set exp.docker=false."
_ON_GPUS = "'${exp.device_type}' == 'gpu'"

_DEFAULTS: Parameters = {f"exp.{name}": "" for name in _LABELS.split()} | {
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
# Further names that DLBS defines and its users' files refer to. An environment variable overrides each.
_EXTRA_DEFAULTS = {"DLBS_ROOT": ".", "CUDA_CACHE_PATH": "", "http_proxy": "", "https_proxy": "", "caffe2.rank": 0}
_EXTRA_DEFAULTS |= {"pytorch.distributed_rank": 0, "caffe.fork": "$('${exp.framework}'.split('_')[0])$"}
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
_FRAMEWORK_KEYS = {
    "pytorch.num_loader_threads": "reader.read_threads",
    "tensorflow.num_intra_threads": "model.threads",
    "mxnet.preprocess_threads": "reader.read_threads",
    "caffe2.num_decode_threads": "reader.read_threads",
    "tensorrt.num_prefetchers": "reader.read_threads",
}
# An experiment that sets any of these is a real step with DLBS's defaults. The other parameters serve every sweep.
_STEP_NAMES = {*_KEYS, "exp.framework", "exp.framework_family", "exp.gpus", "exp.device_type", "exp.data"}
_STEP_NAMES |= {"exp.effective_batch", "exp.num_local_replicas", "exp.num_nodes"}


def _matching(pattern: str, wanted: str) -> Any:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should {wanted}")
        return value

    return Annotated[str, Before(as_text), After(check)]


_SERIES = r"\w+:(str|int|float|bool):\d{1,3}(:\d{0,3})?"
_SOURCES = "|".join(SOURCES)
_TYPES: Parameters = dict.fromkeys(_DEFAULTS, str) | {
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


def _is_real_step(written: Parameters) -> bool:
    return not _STEP_NAMES.isdisjoint(written)


def _unsupported(resolver: ParameterResolver) -> str | None:
    """Return why dlio cannot run an experiment of DLBS's."""
    if (family := resolver["exp.framework_family"]) and family.lower() not in _FRAMEWORKS:
        return f"dlio has no framework {family}. It runs {', '.join(_FRAMEWORKS)}."
    if ":" in resolver["exp.gpus"] and resolver["exp.device_type"] == "gpu":
        return "a replica runs on one GPU, and exp.gpus gives it several."
    return None


def _step_keys(resolver: ParameterResolver, written: Parameters) -> Parameters:
    family = resolver["exp.framework_family"].lower()
    effective_batch = resolver["exp.effective_batch"]
    replica_batch = resolver["exp.replica_batch"]
    replicas = resolver["exp.num_replicas"]
    if effective_batch != replica_batch * replicas:
        raise UsageError(
            f"exp.effective_batch={effective_batch} is not exp.replica_batch={replica_batch} "
            f"times exp.num_replicas={replicas}. Set one of the two batches, and let the other follow."
        )
    for name, key in _KEYS.items():
        if name in written and key in written and str(resolver[name]) != str(resolver[key]):
            raise UsageError(f"{name} and {key} are one setting, and have two values. Remove one.")
    keys = {key: resolver[name] for name, key in _KEYS.items() if resolver[name] != ""}
    keys |= {"train.compute": "model", "model.device": "cuda" if resolver["exp.device_type"] == "gpu" else "cpu"}
    keys["model.precision"] = {"float": "float32"}.get(resolver["exp.dtype"], resolver["exp.dtype"])
    if family:
        keys["framework"] = _FRAMEWORKS[family]
    if resolver["exp.data"].lower() == "synthetic":
        keys["reader.data_loader"] = "synthetic"
    for name, key in _FRAMEWORK_KEYS.items():
        if name in written and name.startswith(f"{family}.") and resolver[name]:
            keys[key] = resolver[name]
    return keys


class DlbsParameters:
    """The `ParameterTranslator` for DLBS's `exp.*`, `runtime.*` and `monitor.*` parameters."""

    def __init__(self) -> None:
        self.types: Mapping[str, Any] = _TYPES
        self.policy_names: Sequence[str] = ("exp.status", "exp.status_msg", "exp.rerun", "exp.ignore_past_errors")
        self.title_names: Sequence[str] = ("exp.model", "model.name", "workload")
        self.log_name = "exp.log_file"
        self.skip_reason_name = "exp.status_msg"
        self.without_container: Parameters = {"exp.docker": False}
        self.declaration_schema: Schema = {"type": "object", "required": ["val"]}

    def unwrap(self, value: Any) -> Any:
        is_declaration = isinstance(value, dict) and "val" in value and value.keys() <= _DECLARATION_FIELDS
        return value["val"] if is_declaration else value

    def is_opaque(self, name: str) -> bool:
        return name == "exp.model_opts"

    def is_known(self, name: str) -> bool:
        return (
            name in {*_DEFAULTS, *_FRAMEWORK_KEYS, "runtime.python"}
            or name.startswith("runtime.env.")
            or name.endswith((".docker_image", ".data_dir"))
        )

    def default(self, name: str, written: Parameters) -> Any:
        if _KEYS.get(name) in written:
            return f"${{{_KEYS[name]}}}"
        if name == "exp.replica_batch" and "exp.replica_batch" not in str(written.get("exp.effective_batch", name)):
            return "$(${exp.effective_batch} // ${exp.num_replicas})$"  # strong scaling
        if name == "exp.data" and written.get("workload"):
            return "real"
        if name in ("exp.docker", "exp.gpus") and not _is_real_step(written):
            return False if name == "exp.docker" else ""
        if name == "exp.docker" and "launch.container" in written:
            return False
        if name in _EXTRA_DEFAULTS and name not in os.environ:
            return _EXTRA_DEFAULTS[name]
        return "" if name.endswith((".docker_image", ".data_dir")) and name not in _DEFAULTS else _DEFAULTS[name]

    def implied_names(self, written: Parameters) -> Iterable[str]:
        return _DEFAULTS if _is_real_step(written) else ()

    def policy(self, resolver: ParameterResolver) -> RunPolicy:
        status = resolver["exp.status"]
        if status in ("disabled", "inactive"):
            return RunPolicy("disable")
        if status == "skipped":
            skip_reason = resolver["exp.status_msg"] or "exp.status says so."
        else:
            skip_reason = _unsupported(resolver)
        rerun = resolver["exp.rerun"]
        if isinstance(rerun, bool):
            rerun = "always" if rerun else "never"
        if skip_reason:
            return RunPolicy("skip", skip_reason, rerun)
        wants_docker = resolver["exp.docker"]
        return RunPolicy(
            "simulate" if status == "simulate" else "run",
            rerun=rerun,
            ignore_past_errors=resolver["exp.ignore_past_errors"],
            no_image_error=_NO_IMAGE if wants_docker else None,
            no_container_remedy="set exp.docker=false" if wants_docker else None,
        )

    def own_keys(self, resolver: ParameterResolver, written: Parameters) -> Parameters:
        keys = _step_keys(resolver, written) if _is_real_step(written) else {}
        if resolver["runtime.launcher"]:
            keys["launch.prefix"] = resolver["runtime.launcher"]
        if "runtime.python" in written:
            keys["launch.python"] = resolver["runtime.python"]
        nodes = resolver["exp.num_nodes"]
        if nodes > 1 and "launch.launcher" in written and resolver["launch.launcher"] == "srun":
            keys["launch.launcher_args"] = f"--nodes={nodes}"
        if resolver["exp.docker"] and resolver["exp.docker_image"]:
            engine, *arguments = resolver["exp.docker_launcher"].split() or ["docker"]
            words = [
                word for word in (*arguments, *resolver["exp.docker_args"].split(" ")) if word not in ("run", "--rm")
            ]
            keys |= {"launch.container": engine, "launch.image": resolver["exp.docker_image"]}
            keys |= {"launch.container_args": " ".join(words), "launch.gpus": resolver["exp.device_type"] == "gpu"}
        return keys

    def environment(self, resolver: ParameterResolver, written: Parameters) -> dict[str, str]:
        found = {}
        if _is_real_step(written) and resolver["exp.device_type"] == "gpu":
            found["CUDA_VISIBLE_DEVICES"] = resolver["runtime.visible_gpus"]
            if resolver["runtime.cuda_cache"]:
                found["CUDA_CACHE_PATH"] = resolver["runtime.cuda_cache"]
        own = [name for name in written if name.startswith("runtime.env.")]
        return found | {name.removeprefix("runtime.env."): as_text(resolver[name]) for name in own}
