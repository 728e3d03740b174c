"""What a rank counts of its checkpoints."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple

from dlio._native.histogram import Histogram
from dlio._native.steps import StepLoop
from dlio.meters.network import NetworkCount
from dlio.meters.writes import WriteStats


class TransferStats(NamedTuple):
    """One rank's part in one write or restore, or in several in a row. `seconds` are those of the slowest rank."""

    name: str
    bytes: int
    seconds: float
    cached_bytes: float | None = None  # as the restore began
    device_bytes_read: int | None = None
    network: NetworkCount | None = None
    merged: int = 1  # how many it stands for. Its name is that of the last.
    requested_bytes: int = 0  # by a restore, with the files' framing and with what it read more than once


class StepTotals(NamedTuple):
    """Sums over some of a rank's steps."""

    steps: float = 0
    samples: float = 0
    seconds: float = 0
    stall_seconds: float = 0
    au_seconds: float = 0  # These two cover only the steps that AU counts.
    au_compute_seconds: float = 0

    @classmethod
    def of(cls, epochs: Iterable[StepLoop]) -> "StepTotals":
        rows = ((epoch.step_seconds.count, *(getattr(epoch, name) for name in cls._fields[1:])) for epoch in epochs)
        return cls(*map(sum, zip(*rows, strict=True)))

    def plus(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(*map(add, self, other))

    def minus(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(*map(sub, self, other))


@dataclass(eq=False, repr=False)
class CheckpointStats:
    """One rank's checkpoints in a whole run."""

    bytes_per_checkpoint: int | None = None  # of all ranks
    whole_ranks: int | None = None
    writes: list[TransferStats] = field(default_factory=list)
    reads: list[TransferStats] = field(default_factory=list)
    write_requests: WriteStats = field(default_factory=WriteStats)
    read_requests: Histogram = field(default_factory=Histogram)
    restore_opens: int = 0
    folder: str | None = None
    file_system: str | None = None
    durable: bool | None = None
    drain_seconds: float | None = None
    overlapped: StepTotals = field(default_factory=StepTotals)  # while a write was under way
    removed: int = 0
    remove_seconds: float = 0
    retries: int = 0
    silences: list[tuple[float, float]] = field(default_factory=list)  # of the folder's file system, in Unix time
    warnings: list[str] = field(default_factory=list)
