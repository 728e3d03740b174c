"""What one rank counts. Rank 0 turns the counts of all ranks into the result."""

import os
import resource
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dlio._native.histogram import Histogram
from dlio._native.steps import StepLoop
from dlio.meters.batch_arrivals import BatchArrivals
from dlio.meters.busy_clock import BusyClock, BusyTime
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.checkpoints import CheckpointStats
from dlio.meters.contention import CoreUse
from dlio.meters.model import ModelStats
from dlio.meters.network import NetworkCount
from dlio.meters.skipped import SkippedSamples
from dlio.meters.timeline import RankTimeline
from dlio.resources import core_quota


@dataclass(eq=False, repr=False)
class AggregatorStats:
    """A rank's work as its group's reader in one epoch."""

    requests_before: int = 0
    requests_after: int = 0
    bytes_sent: int = 0
    send_seconds: float = 0


@dataclass(eq=False, repr=False)
class PipelineStats:
    """The pipeline's work in one epoch. Seconds are summed over its threads."""

    residency: CacheResidency
    bytes_read: int = 0
    retries: int = 0
    metadata_calls: int = 0
    opens: Histogram = field(default_factory=Histogram)
    reads: Histogram = field(default_factory=Histogram)
    sample_bytes: int = 0
    skipped: SkippedSamples = field(default_factory=SkippedSamples)
    decode_seconds: float = 0
    preprocess_seconds: float = 0
    active_seconds: float = 0  # Wall time in which at least one window was being read or decoded.
    loading: BusyTime = field(default_factory=BusyClock)  # Wall time of reading, decoding or preprocessing.
    useful_share: float = 1  # The share of the loaded samples that steps took. An epoch cut short has read ahead.
    core_wait_seconds: float | None = None
    queued_seconds: float = 0  # Wall time in which at least one batch lay ready in the queue.
    queue_full_seconds: float = 0
    queue_peak_bytes: int = 0
    sharing: AggregatorStats | None = None
    hints: dict[str, str] | None = None

    def requests_as_reader(self) -> AggregatorStats:
        """A rank that is a group by itself makes its requests as they are."""
        return self.sharing or AggregatorStats(self.reads.count, self.reads.count)


class JointStats(NamedTuple):
    """The figures of an epoch that depend on all ranks, and could not be worked out once epochs have been merged."""

    times: tuple[float, ...]  # the fields of a `TimeBreakdown`
    steps: int  # of the rank that took the most
    active_seconds: float  # of the rank that has the most


class EpochStats(StepLoop):
    """One rank's epoch, or several in a row. `seconds` and its parts leave out the pauses for checkpoints."""

    def __init__(self, reading: PipelineStats, samples_dropped: int, *, foreign_loader: bool) -> None:
        super().__init__()
        self.reading = reading
        self.samples_dropped = samples_dropped
        self.arrivals = BatchArrivals() if foreign_loader else None
        self.checkpoint_seconds = 0.0
        self.off_clock_loading_seconds = 0.0
        self.cpu_seconds = 0.0
        self.core_use = CoreUse()
        self.device_bytes_read: int | None = None
        self.network = NetworkCount()
        self.merged = 1  # the epochs that it stands for
        self.joint: JointStats | None = None  # It is set before an epoch may be merged with others.
        self.is_cut_short = False  # by `train.duration`
        self.end_seconds: float | None = None  # on the timeline

    def note_arrival(self) -> None:
        if self.arrivals:
            unseen = self.off_clock_loading_seconds
            self.arrivals.note(self.arrived_seconds + unseen, self.au_seconds + unseen, self.au_compute_seconds)

    @property
    def loading_seconds(self) -> float:
        """The time that the readers needed for the samples that the steps took."""
        if self.arrivals:  # Another's loader cannot be timed from inside, so its batches' arrivals stand in.
            return self.arrivals.loading_seconds(self.compute_seconds, self.first_stall_seconds)
        return self.reading.loading.seconds_at(0) * self.reading.useful_share


@dataclass(eq=False, repr=False)
class RankStats:
    """What one rank counted in a whole run."""

    epochs: list[EpochStats] = field(default_factory=list)
    evaluations: list[EpochStats] = field(default_factory=list)
    checkpointing: CheckpointStats = field(default_factory=CheckpointStats)
    cores: frozenset[int] = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))
    core_quota: float = field(default_factory=core_quota)
    peak_rss_bytes: int = 0
    model: ModelStats | None = None
    timeline: RankTimeline = field(default_factory=RankTimeline)


def merge(histograms: Iterable[Histogram]) -> Histogram:
    merged = Histogram()
    for histogram in histograms:
        merged.merge(histogram)
    return merged


def cpu_seconds() -> float:
    """Return the CPU time of this process, and of the workers that it has seen to their end."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def peak_rss_bytes() -> int:
    # getrusage would include what the parent process held when it forked this one.
    high_water = _proc_field("status", "VmHWM")
    return 1024 * (high_water or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def device_bytes_read() -> int | None:
    """Return the bytes that the kernel has fetched from block devices for this process."""
    return _proc_field("io", "read_bytes")


def _proc_field(file: str, name: str) -> int | None:
    try:
        with open(f"/proc/self/{file}") as lines:
            return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), None)
    except OSError:
        return None
