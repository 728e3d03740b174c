"""The `io` section of the result: what was read, and how much of it the page cache held."""

from collections.abc import Sequence
from typing import Any

from dlio.metrics.tally import Caching, EpochTally, merge, spread

_IN_MEMORY = ("tmpfs", "ramfs")
# Reads from these reach the kernel's count of bytes from storage. On others a count of 0 may be a false "all cached".
_COUNTED = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat", "ntfs3", *_IN_MEMORY)
# These cache in memory of their own, so an empty page cache proves nothing.
_OWN_CACHE = ("gpfs", "zfs", "beegfs")


def resident_share(cachings: Sequence[Caching]) -> float | None:
    """Return the share of the dataset that was in the page cache, unless the kernel hid it for most files."""
    known = sum(caching.known_bytes for caching in cachings)
    if 2 * known <= sum(caching.seen_bytes for caching in cachings):
        return None
    return sum(caching.resident_bytes for caching in cachings) / known


def _cache(tallies: Sequence[EpochTally], bytes_read: int, file_system: str | None, direct: bool) -> dict[str, Any]:
    if file_system == "s3":  # whatever a server caches, its clients cannot see
        return dict.fromkeys(("device_bytes_read", "cached_percent", "cached_from"))
    counts = [tally.device_bytes_read for tally in tallies if tally.device_bytes_read is not None]
    device = sum(counts) if tallies and len(counts) == len(tallies) else None
    resident = None if direct or file_system in _OWN_CACHE else resident_share([t.reading.caching for t in tallies])
    if file_system not in _COUNTED:  # such as an overlay: the count is believed only if it shows the expected misses
        missing = bytes_read * (1 - (resident or 0))
        device = device if device and missing and device >= missing / 2 else None
    cached, source = None, None
    if bytes_read and file_system in _IN_MEMORY:
        cached, source = 100.0, "file system"
    elif bytes_read and device is not None:
        cached, source = max(0.0, 100 * (1 - device / bytes_read)), "counters"
    elif bytes_read and resident is not None:
        cached, source = 100 * resident, "residency"
    return {"device_bytes_read": device, "cached_percent": cached, "cached_from": source}


def _seen_by_the_kernel(tallies: Sequence[EpochTally], needed: float, file_system: str | None) -> dict[str, Any]:
    """With no count of the bytes read, those `needed` by the samples stand in for it."""
    cache = _cache(tallies, round(needed), file_system, direct=False)
    device = cache["device_bytes_read"]
    return cache | {"device_amplification": device / needed if needed and device is not None else None}


def io_section(
    epochs: Sequence[Sequence[EpochTally]],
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
    tallies = [tally for epoch in epochs for tally in epoch]
    readings = [tally.reading for tally in tallies]
    bytes_read = sum(reading.bytes_read for reading in readings)
    from_storage = [epoch for epoch in epochs if any(tally.reading.bytes_read for tally in epoch)]
    needed = own_bytes * sum(tally.samples for epoch in from_storage for tally in epoch)
    cache = _cache(tallies, bytes_read, file_system, direct)
    device = cache["device_bytes_read"]
    section: dict[str, Any] = {
        "bytes_read": bytes_read,
        "bytes_per_second": bytes_read / seconds if seconds else None,
        "reads": sum(reading.reads.count for reading in readings),
        "opens": sum(reading.opens.count for reading in readings),
        "retries": sum(reading.retries for reading in readings),
        **cache,
        "read_amplification": bytes_read / needed if needed else None,
        "device_amplification": device / needed if needed and device is not None else None,
        "read_seconds": spread(reading.reads for reading in readings),
        "open_seconds": spread(reading.opens for reading in readings),
        "read_histogram": merge(reading.reads for reading in readings).bins(),
        "open_histogram": merge(reading.opens for reading in readings).bins(),
        "active_seconds": sum(max(tally.reading.active_seconds for tally in epoch) for epoch in epochs),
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
    return unknown | _seen_by_the_kernel(tallies, own_bytes * sum(tally.samples for tally in tallies), file_system)
