"""The result's `replay` section, and the warnings that follow from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlio.meters.cache_residency import resident_share
from dlio.meters.mounts import IN_MEMORY
from dlio.meters.network import fetched
from dlio.meters.replay import ReplayStats
from dlio.meters.timeline import MOST_INTERVALS
from dlio.results.io import COUNTED_FILE_SYSTEMS
from dlio.results.models.replay import RecordedJob, Replay, ReplayingRank, ReplayTimeline
from dlio.results.spread import bins, spread
from dlio.units import plural

_MOST_CACHED_PERCENT = 5
_SHORTEST_INTERVAL_SECONDS = 0.1


class ReplaySetup(NamedTuple):
    """The fields of the section that are known before the replay begins."""

    job: RecordedJob
    folder: str
    file_system: str | None
    make_seconds: float
    speed: float


def _timeline(ranks: Sequence[ReplayStats], seconds: float, *, is_paced: bool) -> ReplayTimeline:
    count = min(MOST_INTERVALS, math.ceil(seconds / _SHORTEST_INTERVAL_SECONDS))
    edges = np.linspace(0, seconds, count + 1)
    columns = [np.array(rank.moments).T for rank in ranks]
    read, written, behind = (
        np.array([np.interp(edges, times, values[place]) for times, *values in columns]) for place in range(3)
    )
    return ReplayTimeline(
        seconds=np.round(edges[1:], 6).tolist(),
        read_bytes_per_second=np.round(np.diff(read.sum(axis=0)) * count / seconds).tolist(),
        write_bytes_per_second=np.round(np.diff(written.sum(axis=0)) * count / seconds).tolist(),
        behind_seconds=np.round(behind.max(axis=0)[1:], 6).tolist() if is_paced else None,
    )


def _device_bytes(file_system: str | None, ranks: Sequence[ReplayStats]) -> int | None:
    counts = [rank.device_bytes_read for rank in ranks if rank.device_bytes_read is not None]
    return sum(counts) if file_system in COUNTED_FILE_SYSTEMS and len(counts) == len(ranks) else None


def _cached_percent(file_system: str | None, bytes_read: int, fetched_bytes: int | None) -> float | None:
    if bytes_read and file_system in IN_MEMORY:
        return 100.0
    return max(0.0, 100 * (1 - fetched_bytes / bytes_read)) if bytes_read and fetched_bytes is not None else None


def replay_section(setup: ReplaySetup, ranks: Sequence[ReplayStats], hosts: Sequence[str], *, is_whole: bool) -> Replay:
    """Every rank has begun its replay. It `is_whole` if all have reached their ends."""
    seconds = max(1e-9, *(rank.seconds for rank in ranks))
    calls = sum(rank.calls for rank in ranks)
    bytes_read = sum(rank.bytes_read for rank in ranks)
    bytes_written = sum(rank.bytes_written for rank in ranks)
    opens = sum(rank.opens.count for rank in ranks)
    metadata_calls = sum(rank.metadata.count for rank in ranks)
    histograms = [one for rank in ranks for one in (rank.opens, rank.reads, rank.writes, rank.syncs, rank.metadata)]
    flush_seconds = max(rank.flush_seconds for rank in ranks)
    device = _device_bytes(setup.file_system, ranks)
    network = fetched([rank.network for rank in ranks], bytes_read, exact=False).bytes
    return Replay(
        **setup._asdict(),
        seconds=seconds,
        behind_seconds=seconds - setup.job.seconds / setup.speed if setup.speed and is_whole else None,
        call_behind_seconds=spread(rank.behind for rank in ranks),
        late_seconds=max(rank.late_seconds for rank in ranks),
        evict_seconds=sum(rank.evict_seconds for rank in ranks),
        flush_seconds=flush_seconds,
        calls=calls,
        calls_per_second=calls / seconds,
        call_seconds=sum(histogram.total_ns for histogram in histograms) / 1e9,
        waited_seconds=sum(rank.waited_seconds for rank in ranks),
        calls_differed=sum(rank.differed for rank in ranks),
        calls_skipped=sum(rank.skipped for rank in ranks),
        bytes_read=bytes_read,
        read_bytes_per_second=bytes_read / seconds,
        reads=sum(rank.reads.count for rank in ranks),
        read_seconds=spread(rank.reads for rank in ranks),
        read_histogram=bins(rank.reads for rank in ranks),
        bytes_written=bytes_written,
        write_bytes_per_second=bytes_written / (seconds + flush_seconds),
        writes=sum(rank.writes.count for rank in ranks),
        write_seconds=spread(rank.writes for rank in ranks),
        write_histogram=bins(rank.writes for rank in ranks),
        syncs=sum(rank.syncs.count for rank in ranks),
        sync_seconds=spread(rank.syncs for rank in ranks),
        opens=opens,
        opens_per_second=opens / seconds,
        open_seconds=spread(rank.opens for rank in ranks),
        metadata_calls=metadata_calls,
        metadata_calls_per_second=metadata_calls / seconds,
        metadata_seconds=spread(rank.metadata for rank in ranks),
        cached_percent=_cached_percent(setup.file_system, bytes_read, network if device is None else device),
        device_bytes_read=device,
        network_bytes_read=network,
        timeline=_timeline(ranks, seconds, is_paced=bool(setup.speed)),
        per_rank=[
            ReplayingRank(
                rank=number,
                host=host,
                seconds=rank.seconds,
                bytes_read=rank.bytes_read,
                bytes_written=rank.bytes_written,
                cpu_seconds=rank.cpu_seconds,
                peak_rss_bytes=rank.peak_rss_bytes,
            )
            for number, (rank, host) in enumerate(zip(ranks, hosts, strict=True))
        ],
    )


def _cache_warnings(section: Replay, ranks: Sequence[ReplayStats], *, evicts: bool) -> list[str]:
    if section.file_system in IN_MEMORY:
        return [f"The folder is on {section.file_system}, which is memory: the times are not any storage's."]
    if 100 * (resident := resident_share([rank.residency for rank in ranks]) or 0) > _MOST_CACHED_PERCENT:
        return [f"{resident:.0%} of the files could not be evicted after they were made, and were read from memory."]
    if section.cached_percent is None and section.bytes_read:
        return [f"It is not known how much of what was read came from a cache of {section.file_system}."]
    if (section.cached_percent or 0) > _MOST_CACHED_PERCENT:
        why = "The job reads files that it writes, or bytes that it has only just read."
        why = why if evicts else "replay.cache is keep, so nothing was evicted once the replay had begun."
        return [f"{section.cached_percent:.0f}% of what was read came from memory. {why}"]
    return []


def replay_warnings(section: Replay, ranks: Sequence[ReplayStats], *, evicts: bool) -> list[str]:
    """Return what to know before trusting the section's figures."""
    warnings = _cache_warnings(section, ranks, evicts=evicts)
    if section.calls_differed:
        first = next(rank.first_difference for rank in ranks if rank.first_difference)
        skipped = f" So {plural(section.calls_skipped, 'call')} could not be made." if section.calls_skipped else ""
        warnings.append(
            f"{plural(section.calls_differed, 'call')} did not end as the job's did, as happens where a file was "
            f"changed by a means that the trace does not show. For one, {first}.{skipped}"
        )
    return warnings
