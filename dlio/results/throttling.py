"""How much of a run's time the keys that slow the storage on purpose account for."""

from collections.abc import Mapping
from typing import Any

from dlio.workload import Workload


def _link_seconds(workload: Workload, result: Mapping[str, Any]) -> float:
    limit = workload.storage.bandwidth_limit
    return max(rank["bytes_read"] for rank in result["per_rank"]) / limit if limit else 0


def slowed_by(workload: Workload, result: Mapping[str, Any]) -> str | None:
    """Return the key that slows the storage on purpose, if one accounts for half of the reading or more."""
    io = result["io"]
    if not io["reading_seconds"] or not io["active_seconds"]:
        return None
    latency = (workload.storage.added_latency or 0) / io["read_seconds"]["mean"]
    link = _link_seconds(workload, result) / min(io["active_seconds"], io["reading_seconds"])
    if latency + link < 0.5:
        return None
    return "storage.bandwidth_limit" if link > min(latency, 0.8) else "storage.added_latency"


def least_seconds(workload: Workload, result: Mapping[str, Any]) -> float:
    """Return the time that those keys would make the reads take on a client that costs nothing."""
    if not result["io"]["reads"]:
        return 0
    readers = workload.reader.read_threads * result["accelerators"]
    latency = (workload.storage.added_latency or 0) * result["io"]["reads"] / readers
    return float(max(latency, _link_seconds(workload, result)))
