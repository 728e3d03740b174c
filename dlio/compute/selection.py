"""Chooses a rank's device and its share of the cores, and loads the executor of a framework."""

import importlib
import os

from dlio.cluster import Cluster
from dlio.compute.executor import Executor, explained
from dlio.compute.options import ExecutorOptions
from dlio.errors import UsageError
from dlio.meters.gpus import visible_uuids
from dlio.models.sources import ModelSource
from dlio.models.support import lacking_layers
from dlio.resources import core_quota
from dlio.units import plural
from dlio.workload.keys.real_model import RUNTIMES, WORKER_FRAMEWORKS, RealModelKeys

# For each framework: its package, and the module and the class of its executor.
_EXECUTORS = {
    "pytorch": ("torch", "pytorch", "PyTorch"),
    "tensorflow": ("tensorflow", "tensorflow", "TensorFlow"),
    "onnxruntime": ("onnxruntime", "onnx_runtime", "OnnxRuntime"),
    "openvino": ("openvino", "open_vino", "OpenVino"),
    "tensorrt": ("tensorrt", "tensor_rt", "TensorRt"),
    "mxnet": ("mxnet", "mxnet", "MxNet"),
    "caffe": ("caffe", "caffe", "Caffe"),
    "caffe2": ("caffe2.python.workspace", "caffe2", "Caffe2"),
}


def check_support(source: ModelSource, framework: str, keys: RealModelKeys) -> None:
    """Refuse what a framework cannot do, without loading it."""
    if keys.python and framework in RUNTIMES:
        raise UsageError(
            f"{framework} runs only in dlio's own process. Leave model.python unset, and install dlio in that Python."
        )
    if framework not in WORKER_FRAMEWORKS:
        return
    if keys.precision != "float32":
        raise UsageError(f"dlio runs {framework} only in float32. Set model.precision=float32.")
    if source.kind == "builtin" and (lacking := lacking_layers(framework, source.graph())):
        raise UsageError(
            f"{framework} lacks {'a layer' if len(lacking) == 1 else 'layers'} that {source.name} needs: "
            f"{', '.join(lacking)}. `dlio models` shows which framework runs which network."
        )


def check_devices(devices: tuple[str, ...], framework: str) -> None:
    kinds = {device.partition(":")[0] for device in devices}
    known = {"openvino": ("cpu", "gpu", "npu"), "tensorrt": ("cuda",)}.get(framework, ("cpu", "cuda"))
    if unknown := kinds.difference(known):
        raise UsageError(f"{framework} has no device {min(unknown)}. Set model.device to {' or '.join(known)}.")
    if len(kinds) > 1:
        raise UsageError("model.device mixes kinds of device, whose steps would not be alike. List one kind.")


def _gpu_at(shown: str | None, number: int) -> str | None:
    """Return what identifies the GPU that a rank calls `number`, or None if it sees fewer."""
    if shown is None:
        return str(number)
    names = shown.split(",") if shown else []
    return names[number] if number < len(names) else None


def _first_free_numbers(shown: list[str | None]) -> list[int]:
    """Give each rank the first GPU that is still free. Those that see the fewest choose first."""
    numbers = [0] * len(shown)
    taken = set()
    for place in sorted(range(len(shown)), key=lambda place: (shown[place] is None, (shown[place] or "").count(","))):
        while (gpu := _gpu_at(shown[place], numbers[place])) and gpu in taken:
            numbers[place] += 1
        taken.add(gpu)
    return numbers


def device_of(devices: tuple[str, ...], hosts: tuple[str, ...], shown: list[str | None], rank: int) -> str:
    """Return a rank's own device. `shown` names the GPUs that each rank sees, with commas between, where known."""
    kind = devices[0].partition(":")[0]
    if kind in ("cpu", "npu"):
        return devices[0]
    neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    place = neighbours.index(rank)
    shown = [shown[other] for other in neighbours]
    if devices == (kind,):  # where too few are left, the framework says that there is no such device
        return f"{kind}:{_first_free_numbers(shown)[place]}"
    each = devices * len(neighbours) if len(devices) == 1 else devices
    if len(each) == len(neighbours) and all(":" in device for device in each):
        gpus = [_gpu_at(seen, int(device.partition(":")[2])) for seen, device in zip(shown, each, strict=True)]
        if all(gpus.count(gpu) == 1 for gpu in gpus if gpu):
            return each[place]
    raise UsageError(
        f"model.device is {','.join(devices)}, and {hosts[rank]} has {plural(len(neighbours), 'rank')}. "
        f"Each rank takes a GPU of its own: list one for each rank, or set {kind}."
    )


def own_device(devices: tuple[str, ...], cluster: Cluster) -> str:
    """Every rank calls this. Where Slurm hides other GPUs, every task calls its own 0, so UUIDs are compared."""
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices[0].startswith("cuda") and cluster.size > 1 and (uuids := visible_uuids()):
        shown = ",".join(uuids)
    return device_of(devices, tuple(cluster.hosts), cluster.gather(shown), cluster.rank)


def share_of_cores(cluster: Cluster) -> int | None:
    """Return how many threads this rank's step may keep busy, or None if it has the whole host. Every rank calls this.

    Frameworks know nothing of other ranks or of a cgroup's quota, and ONNX Runtime also disregards the affinity mask.
    """
    mask = os.sched_getaffinity(0)
    masks = cluster.gather(mask)
    sharing = sum(not masks[rank].isdisjoint(mask) for rank in cluster.neighbours)
    share = min(len(mask) / sharing, core_quota() / len(cluster.neighbours))
    return None if share == os.cpu_count() else max(1, int(share))


def load_executor(options: ExecutorOptions) -> Executor:
    """Return the backend, whatever batches it takes."""
    package, module, name = _EXECUTORS[options.framework]
    module = f"dlio.compute.{module}"
    with explained(options, "loading"):
        if options.keys.python or options.framework in WORKER_FRAMEWORKS:
            from dlio.compute.worker.client import WorkerExecutor

            return WorkerExecutor(options, package, module, name)
        executor: Executor = getattr(importlib.import_module(module), name)(options)
    return executor


def open_executor(options: ExecutorOptions) -> Executor:
    executor = load_executor(options)
    if options.keys.input_shape not in ((), executor.input_shape):
        misfit = f"samples of {list(executor.input_shape)}. Leave model.input_shape unset"
    elif executor.fixed_batch not in (None, options.batch_size):
        misfit = f"batches of {executor.fixed_batch}. Set reader.batch_size={executor.fixed_batch}"
    else:
        return executor
    executor.close()
    raise UsageError(f"{options.source.name} takes only {misfit}.")
