"""From a workload's keys to a backend: the framework, the phase and this rank's device."""

import importlib
import os

from dlio.cluster import Cluster
from dlio.compute.backend import Backend, Setup, explained
from dlio.errors import UsageError
from dlio.models.sources import source_of
from dlio.units import plural
from dlio.workload import Workload
from dlio.workload.keys.network import RUNTIMES, is_real
from dlio.workload.schema import changed, completed

_BACKENDS = {
    "pytorch": ("pytorch", "PyTorch"),
    "tensorflow": ("tensorflow", "TensorFlow"),
    "onnxruntime": ("onnx_runtime", "OnnxRuntime"),
    "openvino": ("open_vino", "OpenVino"),
}


def check_devices(devices: tuple[str, ...], framework: str) -> None:
    kinds = {device.partition(":")[0] for device in devices}
    known = ("cpu", "gpu", "npu") if framework == "openvino" else ("cpu", "cuda")
    if unknown := kinds.difference(known):
        raise UsageError(f"{framework} has no device {min(unknown)}. Set model.device to {' or '.join(known)}.")
    if len(kinds) > 1:
        raise UsageError("model.device mixes kinds of device, whose steps would not be alike. List one kind.")


def _check_means(workload: Workload, framework: str) -> None:
    keys, runtimes_own = workload.model, changed(workload, "model.requests", "model.streams")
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
        convert = " or write it for that runtime with `dlio convert`" * (framework in RUNTIMES and source.kind != "ir")
        raise UsageError(
            f"{framework} cannot run {source.name}. Set framework to {' or '.join(source.frameworks)}{convert}."
        )
    trains = source.trains and framework not in RUNTIMES
    if workload.train.phase == "training" and not trains:
        what = framework if framework in RUNTIMES else f"{source.name} is a stored graph, and"
        raise UsageError(f"{what} can only infer. Set train.phase=inference.")
    _check_means(workload, framework)
    phase = workload.train.phase or ("training" if trains else "inference")
    return completed(workload, {"framework": framework, "train.phase": phase})


def device_of(devices: tuple[str, ...], hosts: tuple[str, ...], shown: list[str | None], rank: int) -> str:
    """Return a rank's own device. `shown` holds each rank's CUDA_VISIBLE_DEVICES."""
    first, neighbours = devices[0], [other for other, host in enumerate(hosts) if host == hosts[rank]]
    if first in ("cpu", "npu"):
        return first
    if len(devices) == 1:  # a launcher may show each rank other GPUs, which it then counts from 0
        neighbours = [other for other in neighbours if shown[other] == shown[rank]]
    place, count = neighbours.index(rank), len(neighbours)
    if devices in (("cuda",), ("gpu",)):
        return f"{first}:{place}"
    numbered = {device for device in devices if ":" in device}
    if len(devices) != count or len(numbered) != count:
        raise UsageError(
            f"model.device is {','.join(devices)}, and {hosts[rank]} has {plural(count, 'rank')}. "
            f"Each rank takes a GPU of its own: list one for each rank, or set {first.partition(':')[0]}."
        )
    return devices[place]


def own_device(devices: tuple[str, ...], cluster: Cluster) -> str:
    return device_of(
        devices, tuple(cluster.hosts), cluster.gather(os.environ.get("CUDA_VISIBLE_DEVICES")), cluster.rank
    )


def _share_of_cores(cluster: Cluster) -> int | None:
    """Left to itself, each rank's framework would start a thread for every core that the ranks share."""
    cores = os.sched_getaffinity(0)
    places = zip(cluster.hosts, cluster.gather(cores), strict=True)
    sharing = sum(host == cluster.hosts[cluster.rank] and not theirs.isdisjoint(cores) for host, theirs in places)
    return max(1, len(cores) // sharing) if sharing > 1 else None


def setup_of(workload: Workload, cluster: Cluster) -> Setup:
    """Every rank calls this."""
    workload = resolve_step(workload)
    keys = workload.model
    assert workload.framework
    return Setup(
        source_of(keys.name),
        workload.framework,
        keys,
        workload.reader.batch_size,
        own_device(keys.device, cluster),
        workload.train.phase == "training",
        workload.train.seed,
        keys.threads or _share_of_cores(cluster),
        workload.reader.pin_memory,
        cluster,
    )


def load_backend(setup: Setup) -> Backend:
    """Return the backend, whatever batches it takes."""
    module, name = _BACKENDS[setup.framework]
    with explained(setup, "loading"):
        backend: Backend = getattr(importlib.import_module(f"dlio.compute.{module}"), name)(setup)
    return backend


def open_backend(setup: Setup) -> Backend:
    backend = load_backend(setup)
    if setup.keys.input_shape not in ((), backend.input_shape):
        misfit = f"samples of {list(backend.input_shape)}. Leave model.input_shape unset"
    elif backend.fixed_batch not in (None, setup.batch_size):
        misfit = f"batches of {backend.fixed_batch}. Set reader.batch_size={backend.fixed_batch}"
    else:
        return backend
    backend.close()
    raise UsageError(f"{setup.source.name} takes only {misfit}.")
