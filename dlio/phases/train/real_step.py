"""From a workload's keys to the options of a real step."""

import os

from dlio.cluster import Cluster
from dlio.compute.options import ExecutorOptions
from dlio.compute.selection import check_devices, check_support, own_device, share_of_cores
from dlio.errors import UsageError
from dlio.models.sources import CONVERTIBLE, ModelSource, source_of
from dlio.workload import Parameters, Workload
from dlio.workload.keys import completed
from dlio.workload.keys.real_model import RUNTIMES, WORKER_FRAMEWORKS, is_real


def _check_keys(workload: Workload, source: ModelSource, framework: str, phase: str) -> None:
    keys = workload.model
    if framework not in RUNTIMES:
        if keys.requests and (framework, phase) != ("mxnet", "inference"):
            raise UsageError(
                "model.requests is for the inference runtimes, and for inference in MXNet. "
                "Set framework to onnxruntime, openvino or tensorrt, or to mxnet with train.phase=inference."
            )
        if keys.streams:
            raise UsageError("model.streams is for the inference runtimes. Set framework to onnxruntime or openvino.")
        if keys.precision == "int8":
            raise UsageError(
                "model.precision=int8 is for the inference runtimes. "
                "Set framework to onnxruntime, openvino or tensorrt."
            )
    if keys.streams and framework == "tensorrt":
        raise UsageError("TensorRT has a stream for each request. Set model.requests in place of model.streams.")
    if keys.weights and not source.weights:
        raise UsageError(f"model.weights is for the files of Caffe, Caffe2 and MXNet, and {source.name} is not one.")
    check_support(source, framework, keys)
    if keys.provider and framework != "onnxruntime":
        raise UsageError("model.provider is ONNX Runtime's. Set framework=onnxruntime, or leave it unset.")
    check_devices(keys.device, framework)
    if workload.train.accelerators_per_rank > 1:
        raise UsageError(
            "a real step runs on one device. Leave train.accelerators_per_rank at 1, and start a rank for each device."
        )


def resolve_step(workload: Workload) -> Workload:
    """Fill in the framework and the phase of a real step, and refuse keys that cannot work together."""
    if not is_real(workload):
        return workload
    source = source_of(workload.model.name, workload.model.weights)
    framework = workload.framework or source.frameworks[0]
    if framework not in source.frameworks:
        converts = framework in RUNTIMES and source.kind in CONVERTIBLE
        convert = " or write it for that runtime with `dlio convert`" if converts else ""
        raise UsageError(
            f"{framework} cannot run {source.name}. Set framework to {' or '.join(source.frameworks)}{convert}."
        )
    trains = source.trains and framework not in RUNTIMES
    if workload.train.phase == "training" and not trains:
        what = framework if framework in RUNTIMES else f"{source.name} is a stored graph, and"
        raise UsageError(f"{what} can only infer. Set train.phase=inference.")
    phase = workload.train.phase or ("training" if trains else "inference")
    implied: Parameters = {"framework": framework, "train.phase": phase}
    if framework == "tensorrt" and "device" not in workload.model.given:
        implied["model.device"] = ("cuda",)
    workload = completed(workload, implied)
    _check_keys(workload, source, framework, phase)
    return workload


def _threads(workload: Workload, cluster: Cluster) -> int | None:
    if workload.model.threads:
        return workload.model.threads
    share = share_of_cores(cluster)
    stated = os.environ.get("OMP_NUM_THREADS", "")  # these frameworks obey it, unless they are given a count
    if share and workload.framework in ("pytorch", *WORKER_FRAMEWORKS) and stated.isdecimal():
        return min(share, max(1, int(stated)))
    return share


def executor_options(workload: Workload, cluster: Cluster) -> ExecutorOptions:
    """Every rank calls this."""
    workload = resolve_step(workload)
    keys = workload.model
    assert workload.framework
    return ExecutorOptions(
        source_of(keys.name, keys.weights),
        workload.framework,
        keys,
        workload.reader.batch_size,
        own_device(keys.device, cluster),
        workload.train.phase == "training",
        workload.train.seed,
        _threads(workload, cluster),
        workload.reader.pin_memory,
        cluster,
        workload.storage.stall_timeout,
    )
