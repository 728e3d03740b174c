"""From a workload's keys to the options of a real step."""

import os

from dlio.cluster import Cluster
from dlio.compute.executor import ExecutorOptions
from dlio.compute.selection import check_devices, own_device, share_of_cores
from dlio.errors import UsageError
from dlio.models.sources import source_of
from dlio.workload import Workload
from dlio.workload.keys import changed, completed
from dlio.workload.keys.real_model import RUNTIMES, is_real


def _check_keys(workload: Workload, framework: str) -> None:
    keys = workload.model
    runtimes_own = changed(workload, "model.requests", "model.streams")
    if framework not in RUNTIMES and (runtimes_own or keys.precision == "int8"):
        key = runtimes_own[0] if runtimes_own else "model.precision=int8"
        raise UsageError(f"{key} is for the inference runtimes. Set framework to onnxruntime or openvino.")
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
    source = source_of(workload.model.name)
    framework = workload.framework or source.frameworks[0]
    if framework not in source.frameworks:
        convert = (
            " or write it for that runtime with `dlio convert`" if framework in RUNTIMES and source.kind != "ir" else ""
        )
        raise UsageError(
            f"{framework} cannot run {source.name}. Set framework to {' or '.join(source.frameworks)}{convert}."
        )
    trains = source.trains and framework not in RUNTIMES
    if workload.train.phase == "training" and not trains:
        what = framework if framework in RUNTIMES else f"{source.name} is a stored graph, and"
        raise UsageError(f"{what} can only infer. Set train.phase=inference.")
    _check_keys(workload, framework)
    phase = workload.train.phase or ("training" if trains else "inference")
    return completed(workload, {"framework": framework, "train.phase": phase})


def _threads(workload: Workload, cluster: Cluster) -> int | None:
    if workload.model.threads:
        return workload.model.threads
    share = share_of_cores(cluster)
    stated = os.environ.get("OMP_NUM_THREADS", "")  # PyTorch obeys it, unless it is given a count
    if share and workload.framework == "pytorch" and stated.isdecimal():
        return min(share, max(1, int(stated)))
    return share


def executor_options(workload: Workload, cluster: Cluster) -> ExecutorOptions:
    """Every rank calls this."""
    workload = resolve_step(workload)
    keys = workload.model
    assert workload.framework
    return ExecutorOptions(
        source_of(keys.name),
        workload.framework,
        keys,
        workload.reader.batch_size,
        own_device(keys.device, cluster),
        workload.train.phase == "training",
        workload.train.seed,
        _threads(workload, cluster),
        workload.reader.pin_memory,
        cluster,
    )
