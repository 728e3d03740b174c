"""The result's `checkpoint` section, and the warnings that follow from it."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from dlio.meters.checkpoints import StepTotals, TransferStats
from dlio.meters.network import fetched
from dlio.meters.stats import RankStats
from dlio.results.models.checkpoint import BackgroundWriteCost, Checkpoints, Restore, StepSubset, Transfer
from dlio.results.outages import describe_outages, outages_of
from dlio.results.spread import spread
from dlio.units import format_bytes, plural
from dlio.workload.keys.checkpoint import CheckpointKeys
from dlio.workload.keys.storage import StorageKeys

_MOST_CACHED_PERCENT = 5
_MOST_AMPLIFICATION = 1.2
_NOTICEABLE_BYTES = 8 << 20  # Small tensors are mostly framing, which a library reads more than once.
_FEWEST_STEPS = 10  # on each side of a comparison


def _ratio(amount: float | None, whole: float | None) -> float | None:
    return amount / whole if amount is not None and whole else None


def _transfer(ranks: Sequence[TransferStats]) -> Transfer:
    size = sum(rank.bytes for rank in ranks)
    seconds = max(rank.seconds for rank in ranks)
    rate = _ratio(size, seconds)
    return Transfer(name=ranks[0].name, bytes=size, seconds=seconds, bytes_per_second=rate, merged=ranks[0].merged)


class _Origin(NamedTuple):
    """Where restored bytes came from."""

    cached_percent: float | None
    device_bytes_read: int | None
    network_bytes_read: int | None


def _reads_again(size: int, requested: int) -> bool:
    """Return whether restores asked for much more than their size, as `dcp` does on another number of ranks."""
    return requested > _MOST_AMPLIFICATION * size + _NOTICEABLE_BYTES


def _origin(parts: Sequence[TransferStats]) -> _Origin:
    size = sum(part.bytes for part in parts)
    requested = sum(part.requested_bytes for part in parts)
    reads_again = _reads_again(size, requested)
    network = fetched([part.network for part in parts if part.network], size, exact=False)  # A file also has framing.
    if network.source or network.doubt:
        return _Origin(network.cached_percent(requested if reads_again else size), None, network.bytes)
    cached = [part.cached_bytes for part in parts]
    percent = None if None in cached else _ratio(100 * sum(filter(None, cached)), size)
    device = sum(part.device_bytes_read or 0 for part in parts)  # The kernel counts nothing for an object store.
    if reads_again and device:
        percent = 100 * max(0, 1 - device / requested)
    return _Origin(percent, device if device or percent == 100 else None, None)


def _stretch(ranks: Sequence[StepTotals]) -> StepSubset:
    total = StepTotals(*map(sum, zip(*ranks, strict=True)))
    if not total.steps:
        total = StepTotals()  # Rounding leaves a little of a difference that should be 0.
    later = total.au_seconds if total.au_seconds > 1e-9 else None
    return StepSubset(
        steps=round(total.steps / len(ranks)),
        seconds=total.seconds / len(ranks),
        samples_per_second=_ratio(total.samples * len(ranks), total.seconds),
        stall_seconds_per_step=_ratio(total.stall_seconds, total.steps),
        au_percent=_ratio(100 * total.au_compute_seconds, later),
    )


def _overlap(all_stats: Sequence[RankStats]) -> BackgroundWriteCost:
    during = _stretch([stats.checkpointing.overlapped for stats in all_stats])
    between = _stretch([StepTotals.of(stats.epochs).minus(stats.checkpointing.overlapped) for stats in all_stats])
    share = _ratio(during.samples_per_second, between.samples_per_second)
    drains = [stats.checkpointing.drain_seconds for stats in all_stats]
    return BackgroundWriteCost(
        during_writes=during,
        between_writes=between,
        slowdown_percent=None if share is None else 100 * (1 - share),
        drain_seconds=None if None in drains else max(filter(None, drains), default=0.0),
    )


def checkpoint_section(keys: CheckpointKeys, all_stats: Sequence[RankStats], *, trains: bool) -> Checkpoints:
    """Only what every rank finished counts."""
    ranks = [stats.checkpointing for stats in all_stats]
    restores = list(zip(*(rank.reads for rank in ranks), strict=False))
    writes = [_transfer(parts) for parts in zip(*(rank.writes for rank in ranks), strict=False)]
    reads = [_transfer(parts).extended(Restore, **_origin(parts)._asdict()) for parts in restores]
    origin = _origin([part for parts in restores for part in parts])
    bytes_written = sum(write.bytes for write in writes)
    write_seconds = sum(write.seconds for write in writes) or None
    bytes_read = sum(read.bytes for read in reads)
    read_seconds = sum(read.seconds for read in reads) or None
    in_training = bool(writes) and trains
    blocked = fmean(sum(epoch.checkpoint_seconds for epoch in stats.epochs) for stats in all_stats)
    opens = sum(rank.write_requests.opens + rank.restore_opens for rank in ranks)
    whole_ranks = ranks[0].whole_ranks
    silences = [silence for rank in ranks for silence in rank.silences]
    return Checkpoints(
        folder=ranks[0].folder,
        file_system=ranks[0].file_system,
        durable=all(rank.durable for rank in ranks) if writes else None,
        count=sum(write.merged for write in writes),
        bytes_per_checkpoint=ranks[0].bytes_per_checkpoint,
        whole_ranks=whole_ranks,
        subset=whole_ranks is not None and whole_ranks > len(ranks),
        bytes_written=bytes_written,
        write_seconds=write_seconds,
        write_bytes_per_second=_ratio(bytes_written, write_seconds),
        write_request_seconds=spread(rank.write_requests.requests for rank in ranks),
        fsync_seconds=spread(rank.write_requests.fsyncs for rank in ranks),
        read_count=sum(read.merged for read in reads),
        bytes_read=bytes_read,
        read_request_bytes=sum(part.requested_bytes for parts in restores for part in parts),
        read_seconds=read_seconds,
        read_bytes_per_second=_ratio(bytes_read, read_seconds),
        read_request_seconds=spread(rank.read_requests for rank in ranks),
        opens=opens,
        opens_per_second=_ratio(opens, (write_seconds or 0) + (read_seconds or 0)),
        cached_percent=origin.cached_percent,
        device_bytes_read=origin.device_bytes_read,
        network_bytes_read=origin.network_bytes_read,
        blocked_seconds=blocked if in_training else None,
        asynchronous=_overlap(all_stats) if in_training and keys.asynchronous else None,
        removed=max(rank.removed for rank in ranks),
        remove_seconds=max(rank.remove_seconds for rank in ranks) if writes else None,
        retries=sum(rank.retries for rank in ranks),
        outages=outages_of(silences, all_stats[0].timeline.unix_seconds) if writes or reads else [],
        writes=writes,
        reads=reads,
    )


def checkpoint_warnings(keys: CheckpointKeys, storage: StorageKeys, section: Checkpoints) -> list[str]:
    warnings = []
    cached = section.cached_percent
    overlap = section.asynchronous
    requested = section.read_request_bytes or 0
    reads_again = _reads_again(section.bytes_read, requested)
    if reads_again:
        warnings.append(f"The restores asked for {requested / section.bytes_read:.1f} times their size.")
    if cached is not None and cached > _MOST_CACHED_PERCENT:
        why = "the ranks read them again" if reads_again else "they could not be evicted"
        why = "checkpoint.cache is keep" if keys.cache == "keep" else why
        warnings.append(f"{cached:.0f}% of the restored bytes were in memory, as {why}: the rate is not the storage's.")
    if overlap and min(overlap.during_writes.steps, overlap.between_writes.steps) < _FEWEST_STEPS:
        warnings.append(
            f"{overlap.during_writes.steps} steps ran during checkpoint writes and "
            f"{overlap.between_writes.steps} between them: too few to tell what the writes cost the readers."
        )
    if section.durable is False:
        why = f"{describe_place(section)} is memory" if keys.fsync else "checkpoint.fsync is false"
        warnings.append(f"The checkpoints are not durable, as {why}: their rate is not that of a storage device.")
    if section.outages:
        warnings.append(describe_outages(section.outages, f"the file system of {section.folder}"))
    if section.retries:
        warnings.append(f"The checkpoints' times include {plural(section.retries, 'request')} made again.")
    if section.count and storage.write_bandwidth_limit:
        warnings.append("The checkpoints' writes were slowed on purpose, by storage.write_bandwidth_limit.")
    if section.read_count and (storage.added_latency or storage.bandwidth_limit):
        key = "storage.bandwidth_limit" if storage.bandwidth_limit else "storage.added_latency"
        warnings.append(f"The restores were slowed on purpose, by {key}.")
    return warnings


def describe_place(section: Checkpoints) -> str:
    return f"{section.folder} ({section.file_system})" if section.file_system else str(section.folder)


def describe_writes(section: Checkpoints) -> str:
    rate = f"{format_bytes(section.write_bytes_per_second or 0)}/s{'' if section.durable else ', not durable'}"
    return f"They went to {describe_place(section)} at {rate}."
