"""What bound the loading of a model, and what to try."""

from statistics import median

from dlio.meters.contention import SATURATED
from dlio.results.model_load import why_cached
from dlio.results.models.model_load import LoadingRank, ModelLoad
from dlio.results.models.run import Bound, Verdict
from dlio.results.ranks import BRIEF_SECONDS
from dlio.results.verdict.evidence import MOSTLY_PERCENT
from dlio.units import format_bytes, format_seconds, plural
from dlio.workload.keys.model_load import ModelLoadKeys
from dlio.workload.keys.storage import StorageKeys

_SMALL_REQUEST_BYTES = 64 << 10
_AMPLIFIED = 1.2
_BEHIND = 0.2  # A rank is a straggler if it takes this share of the time longer than the others' median.
_BINDING = 0.5  # A limit that explains this share of the time is what bound the load.

Finding = tuple[Bound, str]


def _throttled(load: ModelLoad, keys: ModelLoadKeys, storage: StorageKeys) -> Finding | None:
    most_bytes = max(rank.bytes_read for rank in load.per_rank)
    link = most_bytes / storage.bandwidth_limit if storage.bandwidth_limit else 0
    latency = (storage.added_latency or 0) * load.reads / len(load.per_rank) / keys.in_flight
    if max(link, latency) < _BINDING * load.seconds:
        return None
    return "storage", f"storage.{'bandwidth_limit' if link > latency else 'added_latency'} set that pace."


def _suspended(load: ModelLoad) -> Finding | None:
    rank = max(load.per_rank, key=lambda rank: rank.suspended_seconds)
    if rank.suspended_seconds < _BEHIND * load.seconds:
        return None
    return "client", f"The process on {rank.host} did not run for {format_seconds(rank.suspended_seconds)}."


def _from_memory(load: ModelLoad, keys: ModelLoadKeys) -> Finding | None:
    if (load.cached_percent or 0) < MOSTLY_PERCENT:
        return None
    return "client", f"It came from memory, as {why_cached(load, keys)}, so this says nothing of the storage."


def _straggler(load: ModelLoad) -> Finding | None:
    *others, last = sorted(load.per_rank, key=lambda rank: rank.seconds)
    if not others:
        return None
    behind = last.seconds - median(rank.seconds for rank in others)
    has_more = last.bytes_read > _AMPLIFIED * median(rank.bytes_read for rank in others)
    if behind < max(_BEHIND * load.seconds, BRIEF_SECONDS) or has_more:
        return None
    return "sync", (
        f"Rank {last.rank} on {last.host} ended {format_seconds(behind)} after the others' median. "
        "Look at that host's path to the storage, and at other work there."
    )


def _gpu_copies(load: ModelLoad, keys: ModelLoadKeys, slowest: LoadingRank) -> Finding | None:
    share = (slowest.copy_seconds or 0) / (slowest.seconds * keys.in_flight)
    if share < _BINDING:
        return None
    return "client", f"Copies to the GPU took {share:.0%} of the readers' time, so faster storage would gain little."


def _cpu(load: ModelLoad, keys: ModelLoadKeys, slowest: LoadingRank) -> Finding | None:
    used = sum(rank.cpu_seconds for rank in load.per_rank if rank.host == slowest.host)
    cores = f"{slowest.host_cores:g} core{'s' * (slowest.host_cores != 1)}"
    if (share := min(used / (slowest.host_cores * slowest.seconds), 1)) >= SATURATED:
        return "client", f"The ranks on {slowest.host} used {share:.0%} of their {cores}. More cores would be faster."
    has_one_thread = keys.pattern != "prefetch" and keys.in_flight == 1
    if has_one_thread and (share := min(slowest.cpu_seconds / slowest.seconds, 1)) >= SATURATED:
        return "client", f"The one thread that loads was computing for {share:.0%} of the time, and seldom waited."
    if load.seconds >= BRIEF_SECONDS and (busy := slowest.cores_busy_percent or 0) >= 100 * SATURATED:
        return "client", (
            f"The ranks and other processes kept the {cores} of {slowest.host} {busy:.0f}% busy. "
            "Use an idle host, or more cores."
        )
    return None


def _storage(load: ModelLoad, keys: ModelLoadKeys) -> Finding:
    fetched = load.network_bytes_read or load.device_bytes_read
    rate = f", which delivered {format_bytes(fetched / load.seconds)}/s" if fetched else ""
    return "storage", f"The ranks waited for the storage{rate}."


def _advice(load: ModelLoad, keys: ModelLoadKeys, bound: Bound) -> str:
    amplified = f"{load.read_amplification:.1f} times the bytes that they need"
    if keys.pattern == "eager" and load.read_amplification >= _AMPLIFIED:
        return f"Each rank read every file whole, so they read {amplified}. Try model_load.pattern=parallel."
    if keys.pattern == "prefetch":
        return "A prefetching thread reads one file, in order. Try model_load.pattern=parallel."
    if keys.pattern != "parallel":
        return "Each rank has one request in flight. Try model_load.pattern=parallel."
    request_bytes = load.bytes_read / load.reads
    if request_bytes < min(_SMALL_REQUEST_BYTES, (keys.transfer_size or 0) / 2) and load.reads > 100 * load.files:
        return (
            f"Row-parallel slices made the mean request {format_bytes(request_bytes)}. "
            "A larger model_load.gap_bytes reads across the gaps between them."
        )
    if load.read_amplification >= _AMPLIFIED:
        return f"They read {amplified}: whole blocks, or the gaps that model_load.gap_bytes allows."
    if bound == "storage":
        return f"Each had up to {plural(keys.in_flight, 'request')} in flight, which model_load.read_threads raises."
    return ""


def judge_load(load: ModelLoad, keys: ModelLoadKeys, storage: StorageKeys) -> Verdict:
    """`keys` are those that the load ran with, all filled in."""
    slowest = max(load.per_rank, key=lambda rank: rank.seconds)
    artificial = _throttled(load, keys, storage) or _from_memory(load, keys) or _suspended(load)
    bound, evidence = (
        artificial
        or _gpu_copies(load, keys, slowest)
        or _cpu(load, keys, slowest)
        or _straggler(load)
        or _storage(load, keys)
    )
    took = (
        f"{plural(len(load.per_rank), 'rank')} loaded a model of {format_bytes(load.model_bytes)} in "
        f"{format_seconds(load.seconds / load.loads)}."
    )
    advice = "" if artificial else _advice(load, keys, bound)
    return Verdict(bound=bound, text=" ".join(filter(None, (took, evidence, advice))))
