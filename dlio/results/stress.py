"""The result of `dlio.stress`: what can be told of a loader from outside it."""

import socket
from dataclasses import dataclass, field
from datetime import UTC, datetime

from dlio._native.histogram import Histogram
from dlio.meters.stats import RankStats
from dlio.results.models.io import Io
from dlio.results.models.stress import LoaderUsage, StressResult, StressSteps
from dlio.results.outages import describe_outages, find_outages
from dlio.results.ranks import BRIEF_SECONDS, rank_figures
from dlio.results.spread import spread
from dlio.results.steps import step_figures
from dlio.results.verdict.evidence import Evidence, LoaderCpu
from dlio.results.verdict.judge import judge
from dlio.results.warnings import MOST_HIDDEN
from dlio.units import format_seconds
from dlio.workload.keys.train import MetricKeys
from dlio.workload.loader_settings import LoaderSettings


@dataclass
class BatchCounts:
    """What `stress` counts beside the loop's own counts. A total is None once a batch has not told."""

    samples: int | None = 0
    sample_bytes: int | None = 0
    later_stalls: Histogram = field(default_factory=Histogram)  # The first batch's is left out, as in AU.
    last_stall_seconds: float = 0  # after the last step, until the loader said that it had ended


def _warnings(run: Evidence, counts: BatchCounts, cpu: LoaderCpu, bound: str | None) -> list[str]:
    warnings = []
    if counts.samples is None:
        warnings.append("The samples in a batch could not be counted. Pass samples_in, a function that counts them.")
    if run.train.au_percent and run.time.first_stall_seconds > MOST_HIDDEN * run.time.seconds:
        first = run.share("first_stall_seconds")
        warnings.append(f"Waiting for the first batch took {first} of the time, and AU leaves that out.")
    if run.train.outages and bound != "client":
        warnings.append(describe_outages(run.train.outages, "the loader"))
    if counts.last_stall_seconds > max(run.time.seconds / 10, BRIEF_SECONDS):
        warnings.append(f"The loader took {format_seconds(counts.last_stall_seconds)} to end, which is left out.")
    if older_workers := cpu.usage.older_workers:
        warnings.append(f"{older_workers} of the processes that count as the loader's were running before the call.")
    return warnings


def stress_result(stats: RankStats, counts: BatchCounts, cpu: LoaderCpu) -> StressResult:
    """`stats` has one epoch, of at least one step."""
    train, time = step_figures([stats.epochs], overlap=True, counted=False)
    train.outages = find_outages([stats.timeline], "train", Io(), train)
    evidence = Evidence(
        settings=LoaderSettings(),
        metric=MetricKeys(),
        train=train,
        time=time,
        io=Io(),
        ranks=rank_figures([socket.gethostname()], [stats], counted=False),
        stressed=cpu,
    )
    verdict = judge(evidence)
    usage = cpu.usage
    return StressResult(
        started=datetime.fromtimestamp(stats.timeline.unix_seconds or 0, UTC).isoformat(timespec="seconds"),
        train=train.extended(
            StressSteps,
            samples=counts.samples,
            sample_bytes=counts.sample_bytes,
            samples_per_second=None if counts.samples is None else time.rate(counts.samples),
            last_stall_seconds=counts.last_stall_seconds,
            step_stall_seconds=spread([counts.later_stalls]),
        ),
        loader=LoaderUsage(
            cpu_seconds=cpu.seconds,
            workers=usage.workers,
            peak_memory_bytes=usage.peak_memory_bytes,
            memory_growth_bytes=usage.memory_growth_bytes,
        ),
        verdict=verdict,
        warnings=_warnings(evidence, counts, cpu, verdict.bound),
    )
