"""The `kv_cache` section of the result, and its warnings."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dlio.meters.cache_residency import CacheResidency
from dlio.meters.kv_cache import KvStats
from dlio.meters.stats import EpochStats, PipelineStats
from dlio.results.io import origin_of
from dlio.results.models.io import Origin
from dlio.results.models.kv_cache import KvCache, KvTimeline
from dlio.results.spread import bins, spread
from dlio.units import format_seconds, plural
from dlio.workload.keys import changed
from dlio.workload.keys.kv_cache import KvCacheKeys
from dlio.workload.keys.storage import StorageKeys

_MOST_INTERVALS = 120
_LEAST_INTERVAL_SECONDS = 0.25
_MOST_CACHED_PERCENT = 5
LEAST_REQUESTS_FOR_P99 = 100


def _timeline(ranks: Sequence[KvStats], seconds: float) -> KvTimeline:
    intervals = int(np.clip(seconds / _LEAST_INTERVAL_SECONDS, 1, _MOST_INTERVALS))
    edges = np.linspace(0, seconds, intervals + 1)
    totals = np.zeros((6, intervals + 1))
    for stats in ranks:
        if stats.readings:
            times, *columns = np.array(stats.readings, float).T
            totals += [np.interp(edges, times, column) for column in columns]
    totals[:, 0] = 0
    answered, waited, read, written, requested, hit = np.diff(totals)
    width = seconds / intervals or 1

    def ratios(parts: Iterable[float], wholes: Iterable[float]) -> list[float | None]:
        return [float(part / whole) if whole > 1e-6 else None for part, whole in zip(parts, wholes, strict=True)]

    return KvTimeline(
        seconds=edges[1:].tolist(),
        requests_per_second=(answered / width).tolist(),
        read_bytes_per_second=(read / width).tolist(),
        write_bytes_per_second=(written / width).tolist(),
        first_token_seconds=ratios(waited, answered),
        hit_percent=ratios(100 * hit, requested),
    )


def _origin(ranks: Sequence[KvStats], bytes_read: int, file_system: str | None) -> Origin:
    epochs = []
    for stats in ranks:
        epoch = EpochStats(PipelineStats(CacheResidency(bypassed=not stats.page_cache)), 0, foreign_loader=False)
        epoch.device_bytes_read = stats.device_bytes_read
        epoch.network = stats.network
        epochs.append(epoch)
    return origin_of(epochs, bytes_read, bytes_read, file_system, direct=ranks[0].page_cache == "bypassed")


def _client_busy_share(ranks: Sequence[KvStats], seconds: float) -> float:
    shares = [stats.loop_cpu_seconds for stats in ranks]
    for host in {stats.host for stats in ranks}:
        own = [stats for stats in ranks if stats.host == host]
        cores = min(len(frozenset().union(*(stats.cores for stats in own))), own[0].core_quota)
        shares.append(sum(stats.cpu_seconds for stats in own) / cores)
    return min(1, max(shares) / seconds) if seconds else 0


def kv_cache_section(keys: KvCacheKeys, ranks: Sequence[KvStats], file_system: str | None) -> KvCache:
    """`keys` have the unset ones filled in."""
    seconds = max(stats.seconds for stats in ranks)

    def total(name: str) -> int:
        return sum(getattr(stats, name) for stats in ranks)

    def rate(name: str) -> float | None:
        return total(name) / seconds if seconds else None

    loading_seconds = sum(stats.loads.total_ns for stats in ranks) / 1e9
    recompute_seconds = total("loaded_tokens") / keys.prefill_tokens_per_second
    first_token = spread(stats.first_tokens for stats in ranks)
    target = keys.first_token_target
    block_bytes = (keys.block_tokens or 0) * (keys.bytes_per_token or 0) if keys.pattern == "blocks" else None
    # The cache notes its size when all of a request's blocks are written, and the end may have cut that off.
    left_bytes = (total("blocks_written") - total("blocks_evicted")) * (block_bytes or 0)
    return _origin(ranks, total("bytes_read"), file_system).extended(
        KvCache,
        file_system=file_system,
        page_cache=ranks[0].page_cache,
        block_bytes=block_bytes,
        capacity_bytes=total("capacity_bytes") or None,
        users=None if keys.is_paced else keys.users,
        seconds=seconds,
        requests=total("requests"),
        requests_unfinished=total("requests") - total("requests_finished"),
        requests_per_second=rate("requests_finished"),
        output_tokens_per_second=rate("output_tokens"),
        blocks_requested=total("blocks_requested"),
        blocks_hit=total("blocks_hit"),
        blocks_hit_in_memory=total("blocks_hit_in_memory"),
        blocks_late=total("blocks_late"),
        hit_percent=100 * total("blocks_hit") / total("blocks_requested") if total("blocks_requested") else None,
        blocks_written=total("blocks_written"),
        blocks_unwritten=total("blocks_added") - total("blocks_written"),
        blocks_evicted=total("blocks_evicted"),
        peak_stored_bytes=max(total("peak_stored_bytes"), left_bytes),
        bytes_read=total("bytes_read"),
        bytes_written=total("bytes_written"),
        read_bytes_per_second=rate("bytes_read"),
        write_bytes_per_second=rate("bytes_written"),
        opens=total("opens"),
        opens_per_second=rate("opens"),
        metadata_calls=total("metadata_calls"),
        metadata_calls_per_second=rate("metadata_calls"),
        retries=total("retries"),
        load_seconds=spread(stats.loads for stats in ranks),
        prefill_seconds=spread(stats.prefills for stats in ranks),
        first_token_seconds=first_token,
        store_seconds=spread(stats.stores for stats in ranks),
        storage_p95_seconds=max(
            (stats.storage_times.quantile(0.95) for stats in ranks if stats.storage_times.count), default=None
        ),
        read_seconds=spread(stats.reads for stats in ranks),
        write_seconds=spread(stats.writing.requests for stats in ranks),
        fsync_seconds=spread(stats.writing.fsyncs for stats in ranks),
        load_histogram=bins(stats.loads for stats in ranks),
        first_token_histogram=bins(stats.first_tokens for stats in ranks),
        loading_seconds=loading_seconds,
        write_wait_seconds=sum(stats.write_wait_seconds for stats in ranks),
        recompute_seconds=recompute_seconds,
        speedup=recompute_seconds / loading_seconds if loading_seconds else None,
        target_met=None if not target or first_token.p99 is None else first_token.p99 <= target,
        client_busy_percent=100 * _client_busy_share(ranks, seconds),
        suspended_seconds=max(stats.suspended_seconds for stats in ranks),
        overloaded_seconds=max(stats.overloaded_seconds for stats in ranks),
        peak_rss_bytes=max(stats.peak_rss_bytes for stats in ranks),
        timeline=_timeline(ranks, seconds),
    )


def kv_cache_warnings(keys: KvCacheKeys, storage: StorageKeys, section: KvCache) -> Iterator[str]:
    if (section.cached_percent or 0) > _MOST_CACHED_PERCENT:
        remedies = {
            "kept": " Set reader.cache=evict.",
            "evicted": " O_DIRECT avoids that, where the file system has it.",
        }
        remedy = "" if section.cached_from == "file system" else remedies.get(section.page_cache or "", "")
        yield (
            f"{section.cached_percent:.0f}% of the blocks' bytes came from this host's memory and not from the "
            f"storage, so the figures are not the storage's.{remedy}"
        )
    if section.requests_unfinished and keys.pattern == "blocks":
        yield (
            f"{plural(section.requests_unfinished, 'request')} still waited for blocks when the run ended. "
            "Their times count only until then, so the latencies are lower bounds."
        )
    if section.blocks_unwritten and keys.pattern == "blocks":
        yield (
            f"The run ended with {plural(section.blocks_unwritten, 'block')} still to be written. "
            "Only the bytes that had been written count."
        )
    if section.suspended_seconds:
        yield (
            f"dlio itself did not run for {format_seconds(section.suspended_seconds)}, as when it is stopped or the "
            "host is swapping. The latencies include that time."
        )
    if not section.requests:
        yield "No request arrived. Raise kv_cache.duration or kv_cache.users."
    elif keys.first_token_target and section.requests < LEAST_REQUESTS_FOR_P99:
        yield f"A p99 of {plural(section.requests, 'request')} is the longest of them. A longer run gives a surer one."
    if slowing := changed(storage, "added_latency", "bandwidth_limit", "write_bandwidth_limit"):
        yield f"The storage was slowed on purpose, by {' and '.join(f'storage.{name}' for name in slowing)}."
