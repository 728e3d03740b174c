"""Times copies between a host's memory and a device's."""

import statistics
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

from dlio.cluster import Cluster
from dlio.compute.pytorch import cuda_device, torch
from dlio.errors import DlioError, gist
from dlio.units import format_bytes

Document = dict[str, Any]

_WARMUP_COPIES = 2


def _copy_seconds(target: Any, source: Any, device: Any, repeats: int, cluster: Cluster) -> Iterator[float]:
    """Ranks copy at the same time, since their devices may share a link."""
    for _ in range(repeats):
        cluster.sync()
        start = perf_counter()
        target.copy_(source, non_blocking=True)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        yield perf_counter() - start


def _of_one_size(device: Any, size: int, repeats: int, cluster: Cluster) -> Iterator[Document]:
    there = torch.ones(size, dtype=torch.uint8, device=device)
    for memory in ("pinned", "pageable") if device.type == "cuda" else ("pageable",):
        here = torch.empty(size, dtype=torch.uint8, pin_memory=memory == "pinned").fill_(2)
        for direction, pair in {"host_to_device": (there, here), "device_to_host": (here, there)}.items():
            times = list(_copy_seconds(*pair, device, _WARMUP_COPIES + repeats, cluster))[_WARMUP_COPIES:]
            seconds = statistics.median(times)
            yield {
                "direction": direction,
                "memory": memory,
                "bytes": size,
                "seconds": seconds,
                "bytes_per_second": size / seconds,
            }


def measure(name: str, sizes: Sequence[int], repeats: int, cluster: Cluster) -> Document:
    """Every rank calls this, with its own device."""
    device = torch.device("cpu") if name == "cpu" else cuda_device(name)
    copies = list[Document]()
    for size in sizes:
        try:
            copies += _of_one_size(device, size, repeats, cluster)
        except RuntimeError as error:
            raise DlioError(
                f"copying {format_bytes(size)} to {name} failed: {gist(error)}. Try a smaller --size."
            ) from error
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {
        "rank": cluster.rank,
        "host": cluster.hosts[cluster.rank],
        "device": name,
        "device_name": model,
        "copies": copies,
    }
