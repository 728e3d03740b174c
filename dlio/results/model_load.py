"""The result's `model_load` section, and the warnings that follow from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlio.meters.cache_residency import resident_share, unwritten_share
from dlio.meters.contention import busy_percent
from dlio.meters.model_load import LoadStats
from dlio.meters.mounts import IN_MEMORY, OWN_CACHE
from dlio.meters.network import NetworkReads, fetched
from dlio.meters.timeline import MOST_INTERVALS
from dlio.results.io import COUNTED_FILE_SYSTEMS
from dlio.results.models.model_load import LoadingRank, LoadTimeline, ModelLoad
from dlio.results.spread import bins, spread
from dlio.units import plural
from dlio.workload.keys.model_load import ModelLoadKeys
from dlio.workload.keys.storage import StorageKeys

_MOST_CACHED_PERCENT = 5
_MOST_HOLES = 0.05
_SHORTEST_INTERVAL_SECONDS = 0.1


class ModelDescription(NamedTuple):
    """The fields of the section that describe the model."""

    folder: str
    file_system: str | None
    generated: bool
    generate_seconds: float | None
    files: int
    tensors: int
    model_bytes: int


def _host_bytes(ranks: Sequence[LoadStats]) -> int:
    """Return the least that the hosts must fetch, if each fetches once what several of its ranks need."""
    return sum(rank.host_bytes * rank.load_seconds.count for rank in ranks)


def _network(ranks: Sequence[LoadStats]) -> NetworkReads:
    return fetched([rank.network for rank in ranks], _host_bytes(ranks), exact=False)


def _cached_percent(file_system: str | None, keys: ModelLoadKeys, ranks: Sequence[LoadStats]) -> float | None:
    residencies = [rank.residency for rank in ranks]
    if file_system in IN_MEMORY:
        return 100.0
    if residencies[0].bypassed:
        return None
    resident = 0.0 if keys.odirect else resident_share(residencies)
    network = _network(ranks)
    if network.source or network.doubt:
        # A network's client may have a cache of its own, so pages that are absent prove nothing.
        counted = network.cached_percent(_host_bytes(ranks))
        return max(counted or 0, 100 * resident) if resident else counted
    if resident is None and file_system in COUNTED_FILE_SYSTEMS and all(rank.counts_device for rank in ranks):
        # The kernel shows a file's pages only to those who own it or may write it. What was not fetched was cached.
        written = 1 - (unwritten_share(residencies) or 0)
        return max(0.0, 100 * (written - sum(rank.device_bytes_read for rank in ranks) / _host_bytes(ranks)))
    return None if resident is None or file_system in OWN_CACHE else 100 * resident


def _timeline(ranks: Sequence[LoadStats]) -> LoadTimeline:
    seconds = max(rank.progress[-1][0] for rank in ranks)
    count = min(MOST_INTERVALS, math.ceil(seconds / _SHORTEST_INTERVAL_SECONDS))
    edges = np.linspace(0, seconds, count + 1)
    totals = np.zeros(len(edges))
    for rank in ranks:
        times, sizes = np.array(rank.progress).T
        grew = np.diff(sizes, prepend=-1) > 0  # A long request's bytes are spread over the time since the last ended.
        totals += np.interp(edges, times[grew], sizes[grew])
    rates = np.diff(totals) / (seconds / count)
    return LoadTimeline(seconds=np.round(edges[1:], 6).tolist(), bytes_per_second=np.round(rates).tolist())


def _per_rank(ranks: Sequence[LoadStats], hosts: Sequence[str], *, on_gpu: bool) -> list[LoadingRank]:
    cores: dict[str, frozenset[int]] = {}
    for rank, host in zip(ranks, hosts, strict=True):
        cores[host] = cores.get(host, frozenset()) | rank.cores
    return [
        LoadingRank(
            rank=number,
            host=host,
            host_cores=min(len(cores[host]), rank.core_quota),
            seconds=rank.seconds,
            weight_bytes=rank.weight_bytes * rank.load_seconds.count,
            bytes_read=rank.bytes_read,
            cpu_seconds=rank.cpu_seconds,
            suspended_seconds=rank.suspended_seconds,
            cores_busy_percent=busy_percent([rank.core_use]),
            copy_seconds=rank.copy_seconds if on_gpu else None,
            peak_rss_bytes=rank.peak_rss_bytes,
        )
        for number, (rank, host) in enumerate(zip(ranks, hosts, strict=True))
    ]


def load_section(
    model: ModelDescription, keys: ModelLoadKeys, ranks: Sequence[LoadStats], hosts: Sequence[str], *, on_gpu: bool
) -> ModelLoad:
    """Every rank has finished at least one load."""
    per_rank = _per_rank(ranks, hosts, on_gpu=on_gpu)
    load_seconds = ranks[0].load_seconds
    seconds = load_seconds.total_ns / 1e9
    bytes_read = sum(rank.bytes_read for rank in ranks)
    weight_bytes = sum(rank.weight_bytes for rank in per_rank)
    opens = sum(rank.opens.count for rank in ranks)
    metadata_calls = sum(rank.metadata_calls for rank in ranks)
    cached = _cached_percent(model.file_system, keys, ranks)
    device = sum(rank.device_bytes_read for rank in ranks)
    is_local = not ranks[0].residency.bypassed and not ranks[0].residency.remote
    return ModelLoad(
        **model._asdict(),
        pattern=keys.pattern,
        odirect=bool(keys.odirect),
        loads=load_seconds.count,
        seconds=seconds,
        load_seconds=spread([load_seconds]),
        each_seconds=ranks[0].each_seconds,
        weight_bytes=weight_bytes,
        bytes_read=bytes_read,
        bytes_per_second=bytes_read / seconds,
        read_amplification=bytes_read / weight_bytes,
        prefetched_bytes=sum(rank.prefetched_bytes for rank in ranks) if keys.pattern == "prefetch" else None,
        cached_percent=cached,
        device_bytes_read=device if is_local and (device or cached == 100) else None,
        network_bytes_read=_network(ranks).bytes,
        opens=opens,
        opens_per_second=opens / seconds,
        metadata_calls=metadata_calls,
        metadata_calls_per_second=metadata_calls / seconds,
        open_seconds=spread(rank.opens for rank in ranks),
        reads=sum(rank.reads.count for rank in ranks),
        read_seconds=spread(rank.reads for rank in ranks),
        read_histogram=bins(rank.reads for rank in ranks),
        retries=sum(rank.retries for rank in ranks),
        timeline=_timeline(ranks),
        per_rank=per_rank,
    )


def why_cached(section: ModelLoad, keys: ModelLoadKeys) -> str:
    """Return the reason that a model was in memory."""
    if section.file_system in IN_MEMORY:
        return f"it is on {section.file_system}"
    return "model_load.cache is keep" if keys.cache == "keep" and not section.odirect else "it could not be evicted"


def load_warnings(
    section: ModelLoad, keys: ModelLoadKeys, storage: StorageKeys, ranks: Sequence[LoadStats]
) -> list[str]:
    """Return what to know before trusting the section's figures."""
    warnings = []
    residencies = [rank.residency for rank in ranks]
    cached = section.cached_percent
    if cached is None and not residencies[0].bypassed:
        why = _network(ranks).doubt or f"the kernel does not show this user what {section.file_system} has cached"
        warnings.append(f"It is not known whether the model came from a cache: {why}.")
    if cached is not None and cached > _MOST_CACHED_PERCENT:
        warnings.append(
            f"{cached:.0f}% of the model was in memory, as {why_cached(section, keys)}: the time is not the storage's."
        )
    if (holes := unwritten_share(residencies) or 0) > _MOST_HOLES:
        warnings.append(f"{holes:.0%} of the model is holes in sparse files, which no storage has to fetch.")
    if section.retries:
        warnings.append(f"The load's time includes {plural(section.retries, 'request')} made again.")
    if storage.added_latency or storage.bandwidth_limit:
        key = "storage.bandwidth_limit" if storage.bandwidth_limit else "storage.added_latency"
        warnings.append(f"The load was slowed on purpose, by {key}.")
    return warnings
