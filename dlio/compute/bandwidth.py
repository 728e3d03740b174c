"""Times copies between a host's memory and a device's."""

import statistics
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Literal

from dlio.cluster import Cluster
from dlio.compute.pytorch import cuda_device, torch
from dlio.documents import Model, means
from dlio.errors import DlioError, gist
from dlio.units import format_bytes

_WARMUP_COPIES = 2

Direction = Literal["host_to_device", "device_to_host"]
Memory = Literal["pinned", "pageable"]


class CopySpeed(Model):
    """Copies of one size, in one direction."""

    direction: Direction = means("Which way they went.")
    memory: Memory = means("The kind of the host's memory.")
    bytes: int = means("Of each.")
    seconds: float = means("The median time.")
    bytes_per_second: float = means("Their quotient.")


class DeviceBandwidth(Model):
    """One rank's copies."""

    rank: int = means("Its number.")
    host: str = means("Where it ran.")
    device: str = means("As `model.device` names it.")
    device_name: str | None = means("The GPU's model.")
    copies: list[CopySpeed] = means("For each size, kind of memory and direction.")


class Bandwidths(Model):
    """What `dlio bandwidth --json` prints."""

    schema: int = means("The version of this format.", default=1)
    devices: list[DeviceBandwidth] = means("That of each rank.")


def _copy_seconds(target: Any, source: Any, device: Any, repeats: int, cluster: Cluster) -> Iterator[float]:
    """Yield the time of each copy. Ranks copy at the same time, since their devices may share a link."""
    for _ in range(repeats):
        cluster.sync()
        start = perf_counter()
        target.copy_(source, non_blocking=True)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        yield perf_counter() - start


def _speeds(device: Any, size: int, repeats: int, cluster: Cluster) -> Iterator[CopySpeed]:
    on_device = torch.ones(size, dtype=torch.uint8, device=device)
    memories: tuple[Memory, ...] = ("pinned", "pageable") if device.type == "cuda" else ("pageable",)
    for memory in memories:
        on_host = torch.empty(size, dtype=torch.uint8, pin_memory=memory == "pinned").fill_(2)
        ways: list[tuple[Direction, Any, Any]] = [
            ("host_to_device", on_device, on_host),
            ("device_to_host", on_host, on_device),
        ]
        for direction, target, source in ways:
            times = list(_copy_seconds(target, source, device, _WARMUP_COPIES + repeats, cluster))
            seconds = statistics.median(times[_WARMUP_COPIES:])
            yield CopySpeed(
                direction=direction, memory=memory, bytes=size, seconds=seconds, bytes_per_second=size / seconds
            )


def measure(name: str, sizes: Sequence[int], repeats: int, cluster: Cluster) -> DeviceBandwidth:
    """Time copies of each size. Every rank calls this, with its own device."""
    device = torch.device("cpu") if name == "cpu" else cuda_device(name)
    copies: list[CopySpeed] = []
    for size in sizes:
        try:
            copies += _speeds(device, size, repeats, cluster)
        except RuntimeError as error:
            raise DlioError(
                f"copying {format_bytes(size)} to {name} failed: {gist(error)}. Try a smaller --size."
            ) from error
    return DeviceBandwidth(
        rank=cluster.rank,
        host=cluster.hosts[cluster.rank],
        device=name,
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        copies=copies,
    )
