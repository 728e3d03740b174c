"""Adds up the counts of two epochs in a row, or of two checkpoints. Only a long run needs that."""

from dataclasses import fields
from operator import add
from typing import TypeVar

from dlio.meters.cache_residency import CacheResidency
from dlio.meters.checkpoints import TransferStats
from dlio.meters.contention import CoreUse
from dlio.meters.network import NetworkCount
from dlio.meters.skipped import MOST_LISTED, SkippedSamples
from dlio.meters.stats import AggregatorStats, EpochStats, JointStats, PipelineStats, merge

Number = TypeVar("Number", int, float)
Record = TypeVar("Record", AggregatorStats, CacheResidency, NetworkCount, PipelineStats)


def _sum_if_known(first: Number | None, second: Number | None) -> Number | None:
    return None if first is None or second is None else first + second


def _summed(first: Record, second: Record) -> Record:
    """Return a record with the sums of their numbers, and of each other field the first value that is set."""
    values = {}
    for field in fields(first):
        one = getattr(first, field.name)
        other = getattr(second, field.name)
        are_numbers = type(one) in (int, float) and type(other) in (int, float)
        values[field.name] = one + other if are_numbers else one or other
    return type(first)(**values)


def _readings(first: PipelineStats, second: PipelineStats) -> PipelineStats:
    both = _summed(first, second)
    both.residency = _summed(first.residency, second.residency)
    both.opens = merge((first.opens, second.opens))
    both.reads = merge((first.reads, second.reads))
    listed = list((first.skipped.first | second.skipped.first).items())[:MOST_LISTED]
    both.skipped = SkippedSamples(first.skipped.count + second.skipped.count, dict(listed))
    both.queue_peak_bytes = max(first.queue_peak_bytes, second.queue_peak_bytes)
    if first.sharing or second.sharing:  # A rank's group may have another reader in each epoch.
        both.sharing = _summed(first.requests_as_reader(), second.requests_as_reader())
    return both


def merged_epochs(first: EpochStats, second: EpochStats) -> EpochStats:
    """Both must have their `joint` figures, which stand in for the readers' own times from now on."""
    assert first.joint
    assert second.joint
    dropped = first.samples_dropped + second.samples_dropped
    both = EpochStats(_readings(first.reading, second.reading), dropped, foreign_loader=False)
    for epoch in (first, second):
        both.add_counts(epoch)
        both.checkpoint_seconds += epoch.checkpoint_seconds
        both.off_clock_loading_seconds += epoch.off_clock_loading_seconds
        both.cpu_seconds += epoch.cpu_seconds
    both.core_use = CoreUse(*map(add, first.core_use, second.core_use))
    both.device_bytes_read = _sum_if_known(first.device_bytes_read, second.device_bytes_read)
    both.network = _summed(first.network, second.network)
    both.merged = first.merged + second.merged
    both.joint = JointStats(
        tuple(map(add, first.joint.times, second.joint.times)),
        first.joint.steps + second.joint.steps,
        first.joint.active_seconds + second.joint.active_seconds,
    )
    both.end_seconds = second.end_seconds
    return both


def merged_transfers(first: TransferStats, second: TransferStats) -> TransferStats:
    return TransferStats(
        second.name,
        first.bytes + second.bytes,
        first.seconds + second.seconds,
        _sum_if_known(first.cached_bytes, second.cached_bytes),
        _sum_if_known(first.device_bytes_read, second.device_bytes_read),
        first.network and second.network and _summed(first.network, second.network),
        first.merged + second.merged,
        first.requested_bytes + second.requested_bytes,
    )
