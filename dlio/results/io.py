"""The `io` section of the result: what was read, and how much of it came from memory and not from the storage."""

from collections.abc import Sequence

from dlio.meters.cache_residency import resident_share, unwritten_share
from dlio.meters.mounts import IN_MEMORY, OWN_CACHE, is_remote
from dlio.meters.network import fetched
from dlio.meters.stats import EpochStats
from dlio.results.models.io import Collective, Io, Origin
from dlio.results.spread import bins, spread
from dlio.results.steps import Epochs

# Reads from these reach the kernel's count of bytes from storage. On others a count of 0 may be a false "all cached".
COUNTED_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "vfat", "exfat", "ntfs3", *IN_MEMORY)


def _remote(all_stats: Sequence[EpochStats], bytes_read: int, *, exact: bool) -> Origin:
    network = fetched([stats.network for stats in all_stats], bytes_read, exact=exact)
    if network.bytes is None:
        return Origin(cached_unknown_because=network.doubt)
    cached = network.cached_percent(bytes_read)
    return Origin(network_bytes_read=network.bytes, cached_percent=cached, cached_from=network.source)


def _local(all_stats: Sequence[EpochStats], bytes_read: int, file_system: str | None, direct: bool) -> Origin:
    residencies = [stats.reading.residency for stats in all_stats]
    counts = [stats.device_bytes_read for stats in all_stats if stats.device_bytes_read is not None]
    device = sum(counts) if all_stats and len(counts) == len(all_stats) else None
    # The holes of a sparse file read as zeros, which come from neither a cache nor a device.
    written = 1 - (unwritten_share(residencies) or 0)
    resident = 0 if direct or file_system in OWN_CACHE else resident_share(residencies) or 0
    # On an overlay, say, the count is believed only if it shows the expected misses.
    if file_system not in COUNTED_FILE_SYSTEMS:
        missing = bytes_read * (written - resident)
        device = device if device and missing > 0 and device >= missing / 2 else None
    origin = Origin(device_bytes_read=device)
    if not bytes_read:
        return origin
    if file_system in IN_MEMORY:
        origin.cached_percent = 100.0
        origin.cached_from = "file system"
    elif device is not None:
        origin.cached_percent = max(0.0, 100 * (written - device / bytes_read))
        origin.cached_from = "counters"
    elif resident >= 0.5:  # Pages that are absent would not prove that the storage was read.
        origin.cached_percent = 100 * min(resident, written)
        origin.cached_from = "residency"
    else:
        origin.cached_unknown_because = f"the kernel does not count what {file_system} fetches for a process"
    return origin


def origin_of(
    all_stats: Sequence[EpochStats], bytes_read: int | None, needed: float, file_system: str | None, *, direct: bool
) -> Origin:
    """Where there is no count of the bytes read, those `needed` by the samples stand in for it."""
    residencies = [stats.reading.residency for stats in all_stats]
    amount = round(needed) if bytes_read is None else bytes_read
    if any(residency.bypassed for residency in residencies):
        origin = Origin()
    elif is_remote(file_system):
        origin = _remote(all_stats, amount, exact=bytes_read is not None)
    else:
        origin = _local(all_stats, amount, file_system, direct)
    if (unwritten := unwritten_share(residencies)) is not None:
        origin.unwritten_percent = 100 * unwritten
    if needed and origin.device_bytes_read is not None:
        origin.device_amplification = origin.device_bytes_read / needed
    return origin


def _needed_bytes(epochs: Epochs, own_bytes: float, bytes_read: int) -> float:
    """Return what the samples that were read take on the storage, or 0 if that is unknown.

    An epoch that was cut short has read samples that no step took, so it is taken to have read as the whole ones did.
    """
    whole = [epoch for epoch in epochs if not any(stats.is_cut_short for stats in epoch)]
    from_storage = [stats for epoch in whole if any(stats.reading.bytes_read for stats in epoch) for stats in epoch]
    if not from_storage:
        return 0
    share = sum(stats.reading.bytes_read for stats in from_storage) / bytes_read
    return own_bytes * sum(stats.samples for stats in from_storage) / share


def _active_seconds(epoch: Sequence[EpochStats]) -> float:
    joint = epoch[0].joint
    return joint.active_seconds if joint else max(stats.reading.active_seconds for stats in epoch)


def io_section(
    epochs: Epochs, seconds: float, file_system: str | None, own_bytes: float, *, direct: bool, counted: bool
) -> Io:
    """Return the figures of the reading. `own_bytes` is the stored size of the mean sample.

    `counted` is false for another's loader, whose requests dlio cannot see.
    """
    all_stats = [stats for epoch in epochs for stats in epoch]
    if not counted:
        needed = own_bytes * sum(stats.samples for stats in all_stats)
        return origin_of(all_stats, None, needed, file_system, direct=False).extended(Io)
    readings = [stats.reading for stats in all_stats]
    bytes_read = sum(reading.bytes_read for reading in readings)
    needed = _needed_bytes(epochs, own_bytes, bytes_read)
    opens = sum(reading.opens.count for reading in readings)
    metadata_calls = sum(reading.metadata_calls for reading in readings)
    return Io(
        **vars(origin_of(all_stats, bytes_read, needed, file_system, direct=direct)),
        bytes_read=bytes_read,
        bytes_per_second=bytes_read / seconds if seconds else None,
        reads=sum(reading.reads.count for reading in readings),
        opens=opens,
        opens_per_second=opens / seconds if seconds else None,
        metadata_calls=metadata_calls,
        metadata_calls_per_second=metadata_calls / seconds if seconds else None,
        retries=sum(reading.retries for reading in readings),
        read_amplification=bytes_read / needed if needed else None,
        read_seconds=spread(reading.reads for reading in readings),
        open_seconds=spread(reading.opens for reading in readings),
        read_histogram=bins(reading.reads for reading in readings),
        open_histogram=bins(reading.opens for reading in readings),
        active_seconds=sum(map(_active_seconds, epochs)),
        reading_seconds=sum(reading.reads.total_ns for reading in readings) / 1e9,
        opening_seconds=sum(reading.opens.total_ns for reading in readings) / 1e9,
        decode_seconds=sum(reading.decode_seconds for reading in readings),
        preprocess_seconds=sum(reading.preprocess_seconds for reading in readings),
        queued_seconds=sum(reading.queued_seconds for reading in readings),
        queue_full_seconds=sum(reading.queue_full_seconds for reading in readings),
        queue_peak_bytes=max((reading.queue_peak_bytes for reading in readings), default=None),
    )


def collective_section(groups: list[list[int]], readers: list[list[int]], epochs: Sequence[EpochStats]) -> Collective:
    """`epochs` are those of all ranks."""
    readings = [epoch.reading for epoch in epochs]
    shared = [reading.requests_as_reader() for reading in readings]
    return Collective(
        groups=groups,
        readers=readers,
        bytes_read=sum(reading.bytes_read for reading in readings),
        bytes_sent=sum(stats.bytes_sent for stats in shared),
        send_seconds=sum(stats.send_seconds for stats in shared),
        requests_before_merging=sum(stats.requests_before for stats in shared),
        requests_after_merging=sum(stats.requests_after for stats in shared),
    )
