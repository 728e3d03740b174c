"""The `io` section of the result: what was read, and how much of it came from memory and not from the storage."""

from collections.abc import Iterator, Sequence
from typing import Any

from dlio.meters.cache_residency import CacheResidency, resident_share, unwritten_share
from dlio.meters.mounts import IN_MEMORY, OWN_CACHE, is_remote
from dlio.meters.network import fetched
from dlio.meters.stats import EpochStats, merge, spread
from dlio.units import plural
from dlio.workload import Workload

# Reads from these reach the kernel's count of bytes from storage. On others a count of 0 may be a false "all cached".
_COUNTED = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat", "ntfs3", *IN_MEMORY)
# These cache in memory of their own, so an empty page cache proves nothing.
_NOTICEABLE_PERCENT = 10
_FIELDS = ("device_bytes_read", "network_bytes_read", "cached_percent", "cached_from", "cached_unknown_because")


def _remote(all_stats: Sequence[EpochStats], bytes_read: int, *, exact: bool) -> dict[str, Any]:
    network = fetched([stats.network for stats in all_stats], bytes_read, exact=exact)
    if network.bytes is None:
        return {"cached_unknown_because": network.doubt}
    cached = network.cached_percent(bytes_read)
    return {"network_bytes_read": network.bytes, "cached_percent": cached, "cached_from": network.source}


def _local(all_stats: Sequence[EpochStats], bytes_read: int, file_system: str | None, direct: bool) -> dict[str, Any]:
    residencies = [stats.reading.residency for stats in all_stats]
    counts = [stats.device_bytes_read for stats in all_stats if stats.device_bytes_read is not None]
    device = sum(counts) if all_stats and len(counts) == len(all_stats) else None
    written = 1 - (unwritten_share(residencies) or 0)  # the kernel makes up the rest, from neither a cache nor a device
    resident = 0 if direct or file_system in OWN_CACHE else resident_share(residencies) or 0
    if file_system not in _COUNTED:  # such as an overlay: the count is believed only if it shows the expected misses
        missing = bytes_read * (written - resident)
        device = device if device and missing > 0 and device >= missing / 2 else None
    section: dict[str, Any] = {"device_bytes_read": device}
    if not bytes_read:
        return section
    if file_system in IN_MEMORY:
        return section | {"cached_percent": 100.0, "cached_from": "file system"}
    if device is not None:
        return section | {"cached_percent": max(0.0, 100 * (written - device / bytes_read)), "cached_from": "counters"}
    if resident >= 0.5:  # pages that are absent do not prove that the storage was read
        return section | {"cached_percent": 100 * min(resident, written), "cached_from": "residency"}
    return section | {"cached_unknown_because": f"the kernel does not count what {file_system} fetches for a process"}


def _origin(
    all_stats: Sequence[EpochStats], bytes_read: int, file_system: str | None, *, direct: bool, exact: bool
) -> dict[str, Any]:
    """Return where the bytes came from."""
    unwritten = unwritten_share([stats.reading.residency for stats in all_stats])
    section = dict.fromkeys(_FIELDS) | {"unwritten_percent": None if unwritten is None else 100 * unwritten}
    if any(stats.reading.residency.bypassed for stats in all_stats):
        return section
    if is_remote(file_system):
        return section | _remote(all_stats, bytes_read, exact=exact)
    return section | _local(all_stats, bytes_read, file_system, direct)


def _seen_by_the_kernel(all_stats: Sequence[EpochStats], needed: float, file_system: str | None) -> dict[str, Any]:
    """With no count of the bytes read, those `needed` by the samples stand in for it."""
    origin = _origin(all_stats, round(needed), file_system, direct=False, exact=False)
    device = origin["device_bytes_read"]
    return origin | {"device_amplification": device / needed if needed and device is not None else None}


def cache_warnings(workload: Workload, io: dict[str, Any], residencies: Sequence[CacheResidency]) -> Iterator[str]:
    """Yield the warnings about eviction, holes and an unknown share from memory, for an `io` section."""
    resident = 100 * (resident_share(residencies) or 0)
    cached = io["cached_percent"] or 0
    if workload.reader.cache == "evict":
        if refusals := sum(residency.refusals for residency in residencies):
            yield f"Eviction from the page cache failed {plural(refusals, 'time')}: the kernel refused it."
        if resident > _NOTICEABLE_PERCENT:
            cause = "Its file system is memory" if io["cached_from"] == "file system" else "Another process may hold it"
            yield f"Eviction failed: {resident:.0f}% of the dataset stayed in the page cache. {cause}."
        elif io["network_bytes_read"] is not None and cached > _NOTICEABLE_PERCENT:
            fuse = any(residency.remote and residency.remote.is_fuse for residency in residencies)
            as_root = " As root, dlio can also evict the small files of a FUSE client." if fuse else ""
            yield (
                f"Despite eviction, {cached:.0f}% of the bytes did not cross the network: the mount's client had them. "
                f"Use a dataset that is several times larger than its cache.{as_root}"
            )
    elif io["cached_percent"] is None and resident > _NOTICEABLE_PERCENT:
        yield f"{resident:.0f}% of the dataset was in the page cache as the epochs began. Use reader.cache=evict."
    if io["cached_unknown_because"]:
        yield f"The share of the bytes that came from a cache is unknown: {io['cached_unknown_because']}."
    if (io["unwritten_percent"] or 0) > _NOTICEABLE_PERCENT:
        yield (
            f"The files are sparse: {io['unwritten_percent']:.0f}% of their bytes are holes, or were allocated and "
            "never written. Those read as zeros with no help from a device, so the figures are not the storage's. "
            "Write the files in full, as `dlio generate` does."
        )


def io_section(
    epochs: Sequence[Sequence[EpochStats]],
    seconds: float | None,
    file_system: str | None,
    own_bytes: float,
    *,
    direct: bool,
    counted: bool,
) -> dict[str, Any]:
    """`epochs` holds, for each epoch, the tallies of the ranks. The mean sample takes `own_bytes` on the storage.

    The calls of someone else's loader are not `counted`.
    """
    all_stats = [stats for epoch in epochs for stats in epoch]
    readings = [stats.reading for stats in all_stats]
    bytes_read = sum(reading.bytes_read for reading in readings)
    from_storage = [epoch for epoch in epochs if any(stats.reading.bytes_read for stats in epoch)]
    needed = own_bytes * sum(stats.samples for epoch in from_storage for stats in epoch)
    origin = _origin(all_stats, bytes_read, file_system, direct=direct, exact=True)
    device = origin["device_bytes_read"]
    section: dict[str, Any] = {
        "bytes_read": bytes_read,
        "bytes_per_second": bytes_read / seconds if seconds else None,
        "reads": sum(reading.reads.count for reading in readings),
        "opens": sum(reading.opens.count for reading in readings),
        "retries": sum(reading.retries for reading in readings),
        **origin,
        "read_amplification": bytes_read / needed if needed else None,
        "device_amplification": device / needed if needed and device is not None else None,
        "read_seconds": spread(reading.reads for reading in readings),
        "open_seconds": spread(reading.opens for reading in readings),
        "read_histogram": merge(reading.reads for reading in readings).bins(),
        "open_histogram": merge(reading.opens for reading in readings).bins(),
        "active_seconds": sum(max(stats.reading.active_seconds for stats in epoch) for epoch in epochs),
        "reading_seconds": sum(reading.reads.total_ns for reading in readings) / 1e9,
        "opening_seconds": sum(reading.opens.total_ns for reading in readings) / 1e9,
        "decode_seconds": sum(reading.decode_seconds for reading in readings),
        "preprocess_seconds": sum(reading.preprocess_seconds for reading in readings),
        "queued_seconds": sum(reading.queued_seconds for reading in readings),
        "queue_full_seconds": sum(reading.queue_full_seconds for reading in readings),
        "queue_peak_bytes": max((reading.queue_peak_bytes for reading in readings), default=None),
    }
    if counted:
        return section
    unknown = {name: spread(()) if isinstance(value, dict) else None for name, value in section.items()}
    return unknown | _seen_by_the_kernel(all_stats, own_bytes * sum(stats.samples for stats in all_stats), file_system)
