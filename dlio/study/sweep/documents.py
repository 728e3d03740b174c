"""What a sweep stores and prints. Each field is one of the JSON, in the same order; docs/sweeps.md explains them."""

from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from dlio.redaction import redact
from dlio.workload import Parameters

RunStatus = Literal["ok", "failed", "skipped"]
Cause = Literal["error", "memory", "time_limit", "killed"]
SweepStatus = Literal["ok", "failed", "interrupted"]

VERSION: Literal[1] = 1
HOST_KEY = "sweep.host"  # the parameter that names a run's host in a sweep on several


@dataclass(frozen=True, kw_only=True)
class SweepIndex:
    """`sweep.json`: the last plan."""

    version: Literal[1]
    variables: list[str] = field(default_factory=list)
    runs: list[str]  # the ids of the active experiments


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """`run.json`: an experiment, and how its last attempt ended."""

    version: Literal[1]
    id: str
    parameters: Parameters
    repeat: int
    log: str | None
    status: RunStatus
    message: str | None = None
    cause: Cause | None = None
    command: list[str] | None = None  # None if no process was started
    seconds: float | None = None

    def redacted(self) -> Self:
        return type(self)(**redact(asdict(self)))


@dataclass(frozen=True, kw_only=True)
class ReportedRun(StoredRun):
    """A run in a sweep's result."""

    existing: bool  # it had finished before this call
    samples_per_second: float | None


@dataclass
class RunCounts:
    """How many of the planned experiments ended in each way. `existing_failed` is a part of `existing`."""

    planned: int = 0
    inactive: int = 0
    existing: int = 0
    existing_failed: int = 0
    successful: int = 0
    failed: int = 0
    skipped: int = 0

    def add(self, run: ReportedRun) -> None:
        if run.existing:
            self.existing += 1
            if run.status == "failed":
                self.existing_failed += 1
        elif run.status == "ok":
            self.successful += 1
        elif run.status == "failed":
            self.failed += 1
        else:
            self.skipped += 1

    def status(self) -> SweepStatus:
        if self.inactive + self.existing + self.successful + self.failed + self.skipped < self.planned:
            return "interrupted"
        return "failed" if self.failed or self.existing_failed else "ok"


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """What `dlio sweep --json` prints."""

    schema: int = 1
    status: SweepStatus
    folder: str
    table: str | None
    seconds: float
    counts: RunCounts
    variables: list[str]
    runs: list[ReportedRun]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """What `dlio sweep --dry-run --json` prints."""

    schema: int = 1
    experiments: list[Parameters]
    variables: list[str]
    warnings: list[str]
