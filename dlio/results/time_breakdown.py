"""The one account of a run's time. Every share, AU and rate in a result follows from it, and so does the verdict.

An epoch's wall time is compute + late + stall + sync + checkpoint. All but the last are "on the clock".
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from statistics import fmean
from typing import NamedTuple

from dlio.meters.stats import EpochStats
from dlio.results.models.steps import Times

# The parts of the wall time, by their fields in the result.
PARTS = {
    "compute_seconds": "computing",
    "late_seconds": "steps ending late",
    "stall_seconds": "waiting for data",
    "sync_seconds": "waiting for other ranks",
    "checkpoint_seconds": "waiting for checkpoints",
}


class RankTimes(NamedTuple):
    """What the account needs of one rank's `EpochStats`, which are too large to send after every epoch."""

    seconds: float
    compute_seconds: float
    late_seconds: float
    stall_seconds: float
    sync_seconds: float
    checkpoint_seconds: float
    first_stall_seconds: float
    longest_stall_seconds: float
    off_clock_loading_seconds: float
    loading_seconds: float
    au_seconds: float
    au_compute_seconds: float

    @classmethod
    def of(cls, stats: EpochStats) -> "RankTimes":
        return cls(*(getattr(stats, name) for name in cls._fields))


@dataclass(frozen=True, eq=False, repr=False)
class TimeBreakdown:
    """The time of some epochs. Each part is the mean over ranks."""

    compute_seconds: float = 0
    late_seconds: float = 0
    stall_seconds: float = 0
    sync_seconds: float = 0
    checkpoint_seconds: float = 0
    # These overlap the parts above.
    first_stall_seconds: float = 0
    longest_stall_seconds: float = 0
    off_clock_loading_seconds: float = 0  # in which the readers went on while the clock stood still
    loading_seconds: float = 0  # that the slowest rank's readers needed for the samples that were taken
    sustained_seconds: float = 0  # that the same steps would take in the middle of a long run

    @classmethod
    def of_epoch(cls, ranks: Sequence[EpochStats | RankTimes], *, overlap: bool) -> "TimeBreakdown":
        """Without `overlap`, reading and computing take turns."""
        seconds = max(rank.seconds for rank in ranks)
        compute = fmean(rank.compute_seconds for rank in ranks)
        utilisation = utilisation_of([ranks])
        # Ranks step together, so the one whose readers need the longest sets the pace of all.
        slowest = max(ranks, key=lambda rank: rank.loading_seconds)
        needed = slowest.loading_seconds + (0 if overlap else slowest.compute_seconds + slowest.late_seconds)
        if utilisation and slowest.compute_seconds:
            sustained = max(compute / utilisation, compute * needed / slowest.compute_seconds)
        else:
            sustained = max(seconds, needed)
        return cls(
            compute_seconds=compute,
            late_seconds=fmean(rank.late_seconds for rank in ranks),
            stall_seconds=fmean(rank.stall_seconds for rank in ranks),
            # A rank that ends its epoch early waits for the others.
            sync_seconds=fmean(rank.sync_seconds + seconds - rank.seconds for rank in ranks),
            checkpoint_seconds=fmean(rank.checkpoint_seconds for rank in ranks),
            first_stall_seconds=fmean(rank.first_stall_seconds for rank in ranks),
            longest_stall_seconds=fmean(rank.longest_stall_seconds for rank in ranks),
            off_clock_loading_seconds=max(rank.seconds + rank.off_clock_loading_seconds for rank in ranks) - seconds,
            loading_seconds=slowest.loading_seconds,
            sustained_seconds=sustained,
        )

    @classmethod
    def total(cls, breakdowns: Sequence["TimeBreakdown"]) -> "TimeBreakdown":
        return cls(*map(sum, zip(*map(astuple, breakdowns), strict=True)))

    def with_drain(self, seconds: float) -> "TimeBreakdown":
        """Add the wait for an asynchronous checkpoint that outlasted the steps."""
        return replace(self, checkpoint_seconds=self.checkpoint_seconds + seconds)

    @property
    def seconds(self) -> float:
        """The time on the clock."""
        return self.compute_seconds + self.late_seconds + self.stall_seconds + self.sync_seconds

    @property
    def moving_seconds(self) -> float:
        """All the time in which data could move, and so what every rate is taken over."""
        return self.seconds + self.off_clock_loading_seconds

    def rate(self, amount: float) -> float | None:
        return amount / self.moving_seconds if self.seconds else None


def utilisation_of(epochs: Sequence[Sequence[EpochStats | RankTimes]]) -> float | None:
    """Return AU as MLPerf Storage defines it, from 0 to 1. `epochs` holds, for each epoch, the counts of the ranks."""
    shares = []
    for rank in zip(*epochs, strict=True):
        if elapsed := sum(stats.au_seconds for stats in rank):
            shares.append(sum(stats.au_compute_seconds for stats in rank) / elapsed)
    return fmean(shares) if shares else None


def wall_seconds(times: Times) -> float:
    """Return the sum of the parts."""
    return float(sum(getattr(times, name) or 0 for name in PARTS))


def share(times: Times, name: str) -> str:
    """Write one of the times as its share of the wall time, as every summary, verdict and page does."""
    return f"{getattr(times, name) / wall_seconds(times):.1%}"


def visible_parts(times: Times) -> list[str]:
    """Return the fields of the parts whose share does not round to 0."""
    return [name for name in PARTS if (getattr(times, name) or 0) > wall_seconds(times) / 2000]
