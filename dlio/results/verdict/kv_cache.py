"""Whether loading cached blocks beat computing them again, and what held the requests up."""

from dlio.results.models.kv_cache import KvCache
from dlio.results.models.run import Bound, Verdict
from dlio.units import format_seconds
from dlio.workload.keys.kv_cache import KvCacheKeys
from dlio.workload.keys.storage import StorageKeys

_BUSY_PERCENT = 85
_BINDING_SHARE = 0.5  # A cause that explains this share of the waiting is named.
_MOST_LATE_SHARE = 0.1  # Even on fast storage, some requests come just after another with the same prefix.


def _against_recomputing(keys: KvCacheKeys, section: KvCache) -> str:
    if section.speedup is None:
        text = "No request found a cached block, so there was nothing to load."
        if section.blocks_evicted:
            text += " Blocks were evicted before they were wanted again: raise kv_cache.capacity_bytes."
        return text
    times = (
        f"{format_seconds(section.loading_seconds)} of loading against {format_seconds(section.recompute_seconds)} "
        f"of prefill at {keys.prefill_tokens_per_second:,.0f} tokens/s"
    )
    if section.requests_unfinished and keys.pattern == "blocks":
        times += ", counting the requests that were cut off only until then"
    if section.speedup >= 1:
        return f"Loading beat recomputing by a factor of {section.speedup:,.1f}: {times}."
    factor = f", by a factor of {1 / section.speedup:,.1f}" if section.speedup else ""
    return f"Loading lost to recomputing{factor}: {times}."


def prefill_misses_target(keys: KvCacheKeys, section: KvCache) -> bool:
    """Return whether the target would have been missed even if loading took no time."""
    return section.target_met is False and (section.prefill_seconds.p99 or 0) > (keys.first_token_target or 0)


def _against_target(keys: KvCacheKeys, section: KvCache) -> str:
    if section.target_met is None:
        return ""
    p99 = format_seconds(section.first_token_seconds.p99 or 0)
    target = format_seconds(keys.first_token_target or 0)
    text = f"The p99 to the first token, {p99}, {'kept' if section.target_met else 'missed'} the target of {target}."
    if not keys.computes:
        text += " That is the wait for the storage alone, since no prefill was emulated."
    if prefill_misses_target(keys, section):
        prefill = format_seconds(section.prefill_seconds.p99 or 0)
        text += f" Prefill alone takes {prefill}, which no faster storage shortens."
        if section.blocks_evicted:
            text += " A larger kv_cache.capacity_bytes leaves less to compute."
    return text


def _late_writes(keys: KvCacheKeys, section: KvCache) -> str:
    """Say whether writes fell behind. A trace's requests do not wait for them, so the latency of loads cannot tell."""
    share = section.blocks_late / (section.blocks_late + section.blocks_hit or 1)
    if not keys.is_paced or share <= _MOST_LATE_SHARE:
        return ""
    return f"Writes fell behind: {share:.0%} of the possible hits were still being written, and were computed again."


def _was_suspended(keys: KvCacheKeys, section: KvCache) -> bool:
    """Return whether a stop of the process explains the longest load, or with no compute the run's length."""
    seconds = (section.load_seconds.max or 0) if keys.computes else section.seconds
    return section.suspended_seconds > _BINDING_SHARE * seconds


def _bound(keys: KvCacheKeys, section: KvCache) -> Bound:
    lost = section.speedup is not None and section.speedup < 1
    missed = section.target_met is False and not prefill_misses_target(keys, section)
    if section.overloaded_seconds:
        return "client"
    if keys.computes and not (lost or missed or section.requests_unfinished or _late_writes(keys, section)):
        return "compute"
    return "client" if section.client_busy_percent >= _BUSY_PERCENT or _was_suspended(keys, section) else "storage"


def _advice_on_storage(section: KvCache, storage: StorageKeys, ranks: int) -> str:
    """Say what held the requests up: a limit that was set, the writes, or else the reads."""
    waited_for_writes = section.write_wait_seconds > _BINDING_SHARE * section.loading_seconds
    writes = f"Requests waited {format_seconds(section.write_wait_seconds)} for the writes of earlier ones. "
    cause = writes if waited_for_writes else ""
    for key, limit, rate, was_needed in (
        ("bandwidth_limit", storage.bandwidth_limit, section.read_bytes_per_second, section.blocks_hit),
        ("write_bandwidth_limit", storage.write_bandwidth_limit, section.write_bytes_per_second, waited_for_writes),
    ):
        # Under a very low limit, not one request ends.
        if limit and (rate >= _BINDING_SHARE * limit * ranks if rate else was_needed):
            return f"{cause}storage.{key} set that pace."
    if waited_for_writes or section.blocks_late > _MOST_LATE_SHARE * section.blocks_hit:
        return f"{cause}If the storage's latency is the limit, raise kv_cache.write_threads."
    return (
        "Requests waited for the storage. If its latency is the limit, raise kv_cache.read_threads; "
        "kv_cache.memory_bytes spares it reads."
    )


def judge_kv_cache(keys: KvCacheKeys, section: KvCache, storage: StorageKeys, ranks: int) -> Verdict:
    if not section.requests:
        return Verdict()
    bound = _bound(keys, section)
    sentences = [_against_recomputing(keys, section), _against_target(keys, section), _late_writes(keys, section)]
    if section.overloaded_seconds:
        sentences.append(
            f"dlio could not keep up with the requests for {format_seconds(section.overloaded_seconds)}, so this says "
            "little of the storage: spread the users over more ranks and cores."
        )
    elif bound == "client" and _was_suspended(keys, section):
        stopped = format_seconds(section.suspended_seconds)
        sentences.append(f"dlio itself did not run for {stopped}, so this says little of the storage. Run again.")
    elif bound == "client":
        sentences.append(
            f"dlio kept its CPU {section.client_busy_percent:.0f}% busy, so the storage may do better: "
            "spread the users over more ranks and cores."
        )
    elif bound == "storage" and keys.computes:
        sentences.append(_advice_on_storage(section, storage, ranks))
    return Verdict(bound=bound, text=" ".join(filter(None, sentences)))
