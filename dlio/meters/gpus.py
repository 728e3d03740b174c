"""A host's NVIDIA GPUs, by NVML. They come in the order of nvidia-smi, whatever CUDA_VISIBLE_DEVICES hides."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dlio.meters.progress import log


class Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml = nvml
        self._index = index

    def _ask(self, what: str, pick: Callable[[Any], Any], *arguments: Any) -> Any:
        """Not every GPU tells everything, and one that is split by MIG or has fallen off the bus tells little."""
        try:
            handle = self._nvml.nvmlDeviceGetHandleByIndex(self._index)
            return pick(getattr(self._nvml, f"nvmlDeviceGet{what}")(handle, *arguments))
        except self._nvml.NVMLError:
            return None

    @property
    def uuid(self) -> str | None:
        uuid: str | None = self._ask("UUID", str)
        return uuid

    @property
    def name(self) -> str | None:
        name: str | None = self._ask("Name", str)
        return name

    @property
    def memory_bytes(self) -> int | None:
        total: int | None = self._ask("MemoryInfo", lambda memory: memory.total)
        return total

    @property
    def power_limit_watts(self) -> float | None:
        watts: float | None = self._ask("EnforcedPowerLimit", lambda milliwatts: milliwatts / 1000)
        return watts

    @property
    def driver(self) -> str:
        return str(self._nvml.nvmlSystemGetDriverVersion())

    def sample(self) -> dict[str, float | None]:
        return {
            "use_percent": self._ask("UtilizationRates", lambda rates: rates.gpu),
            # Version 1 counts what the driver reserves as used, and nvidia-smi does not.
            "memory_bytes": self._ask("MemoryInfo", lambda memory: memory.used, self._nvml.nvmlMemory_v2),
            "power_watts": self._ask("PowerUsage", lambda milliwatts: milliwatts / 1000),
        }


@contextmanager
def gpus() -> Iterator[list[Gpu] | None]:
    """Yield the GPUs, or None if there is no driver that answers."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # a host without it is spared the import
    except OSError:
        yield None
        return
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        log.debug("NVML does not start: %s.", error)
        yield None
        return
    try:
        yield [Gpu(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    finally:
        nvml.nvmlShutdown()


def visible_uuids() -> list[str] | None:
    """Return the UUIDs of the GPUs that CUDA shows this process, or None if NVML cannot tell.

    NVML lists only the GPUs that the process's cgroup may open, and CUDA_VISIBLE_DEVICES counts among those.
    """
    with gpus() as found:
        uuids = [uuid for gpu in found or () if (uuid := gpu.uuid)]
    if not found or len(uuids) < len(found):
        return None
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return uuids
    visible = []
    for name in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if name.isdecimal() and int(name) < len(uuids):
            visible.append(uuids[int(name)])
        elif name.startswith(("GPU-", "MIG-")):  # a GPU's UUID may be cut short
            visible.append(next((uuid for uuid in uuids if uuid.startswith(name)), name))
        else:  # CUDA stops at the first entry that names no GPU
            break
    return visible
