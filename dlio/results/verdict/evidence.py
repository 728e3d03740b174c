"""The figures that a verdict and the warnings rest on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from dlio.results.models.checkpoint import Checkpoints
from dlio.results.models.io import Collective, Io, Mpiio
from dlio.results.models.run import Evaluation, Rank, Straggler
from dlio.results.models.steps import Train
from dlio.results.time_breakdown import TimeBreakdown, share
from dlio.workload.keys.train import MetricKeys
from dlio.workload.loader_settings import LoaderSettings

if TYPE_CHECKING:
    from dlio.meters.process_tree import Usage

MOSTLY_PERCENT = 50  # If this much of the bytes came from memory, or from holes, the figures are not the storage's.
NEARLY_ALL_PERCENT = 90  # If this much came from memory, the storage cannot be what the steps waited for.
_UNEVEN_SHARE = 0.05


class ReaderLimits(NamedTuple):
    """What a rank's reader pool had to work with."""

    decode_threads: int = 1
    queue_limits_readers: bool = False  # whether the queue's bound left some readers idle


class LoaderCpu(NamedTuple):
    """The CPU time of a loader that `dlio.stress` drove, which is all that tells its computing from its waiting."""

    usage: "Usage"
    in_stalls_seconds: float  # of the thread that steps, while it asked for batches
    process_in_stalls_seconds: float  # of all threads of the process, in the same times
    in_steps_seconds: float  # that the emulated step itself used

    @property
    def seconds(self) -> float:
        return max(self.usage.cpu_seconds - self.in_steps_seconds, 0)


class JobWaits(NamedTuple):
    """What the readers of a recorded job did while its steps waited. Each share is of that time, from 0 to 1."""

    readers: int  # of one rank
    has_workers: bool  # whether the readers are other processes than the one that steps
    restarts_workers: bool  # whether some began only after others had ended, as for each epoch
    in_reads: float
    in_metadata: float  # opens, stats and the like
    on_cpu: float  # with the time in which they waited for a core
    is_partly_unseen: bool  # whether the job also read in a way that cannot be recorded


class IdleTime(NamedTuple):
    """The time in which the accelerators did not compute, by its cause.

    It follows the sustained AU, so data that was read before the first step counts as waited for.
    """

    step_seconds: float  # all the time of the steps, with their waits
    in_steps_seconds: float  # all that is lost, but for checkpoints
    rank_seconds: float  # waiting for other ranks that were not themselves waiting for data
    data_seconds: float
    checkpoint_seconds: float


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Evidence:
    """Steps that were fed by dlio's pool, a framework's loader, anyone's loader under `stress`, or in a real job."""

    settings: LoaderSettings
    metric: MetricKeys
    train: Train
    time: TimeBreakdown
    io: Io
    ranks: Sequence[Rank]
    straggler: Straggler | None = None
    checkpoint: Checkpoints | None = None
    evaluation: Evaluation | None = None
    collective: Collective | None = None
    mpiio: Mpiio | None = None
    limits: ReaderLimits = field(default_factory=ReaderLimits)
    stressed: LoaderCpu | None = None
    recorded: JobWaits | None = None

    @property
    def sees_requests(self) -> bool:
        return not self.settings.reader.use_framework_loader and not self.stressed and not self.recorded

    @property
    def readers_a_rank(self) -> int:
        return self.settings.reader.read_threads * self.settings.train.accelerators_per_rank

    @property
    def steps_take_time(self) -> bool:
        return self.settings.train.compute == "model" or bool(self.settings.train.computation_time)

    @property
    def steps_without_a_share(self) -> int:
        """The steps in which a rank had no batch, less those that skipped samples would have filled."""
        return max(0, self.train.empty_steps - self.train.samples_skipped)

    @property
    def has_uneven_shards(self) -> bool:
        """Whether a noticeable share of the ranks' steps had no batch."""
        return bool(self.steps_without_a_share > _UNEVEN_SHARE * self.train.steps * len(self.ranks))

    def share(self, name: str) -> str:
        """Write one of the times of `train` as its share of the wall time."""
        return share(self.train, name)

    @cached_property
    def idle(self) -> IdleTime:
        time = self.time
        sustained = self.train.sustained_au_percent
        step_seconds = 100 * time.compute_seconds / sustained if sustained else time.moving_seconds
        checkpoint_seconds = time.checkpoint_seconds
        if self.checkpoint and self.checkpoint.asynchronous:
            # In a long run, the steps up to the next checkpoint would go on beside the last write.
            interval = time.seconds / self.checkpoint.count
            checkpoint_seconds -= min(self.checkpoint.asynchronous.drain_seconds or 0, interval)
        in_steps = step_seconds - time.compute_seconds
        for_ranks = max(0, time.stall_seconds + time.sync_seconds - time.longest_stall_seconds)
        for_data = max(0, in_steps - time.late_seconds - for_ranks)
        return IdleTime(step_seconds, in_steps, for_ranks, for_data, checkpoint_seconds)
