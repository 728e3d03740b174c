"""The result of `dlio.stress`: what can be told of a loader from outside it."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from dlio._native.histogram import Histogram
from dlio.meters.batch_arrivals import BatchArrivals
from dlio.meters.contention import SATURATED
from dlio.meters.process_tree import Usage
from dlio.meters.stats import spread
from dlio.meters.timeline import MOST_SILENCES, SILENT_SECONDS, Timeline
from dlio.resources import core_quota, usable_cores
from dlio.results.builder import SCHEMA, Document
from dlio.results.io import io_section
from dlio.results.outages import describe_outages, find_outages
from dlio.results.straggler import BRIEF_SECONDS
from dlio.results.time_breakdown import TimeBreakdown, share
from dlio.results.verdict import head_start
from dlio.results.warnings import MOST_HIDDEN
from dlio.units import format_seconds

_WELL_FED_PERCENT = 90
_BUSY = 0.6  # of the time that the loader needed


@dataclass
class Drive:
    """What the steps counted. The `later_` figures leave out the first step, as AU does."""

    unix_seconds: float = field(default_factory=time.time)
    samples: int | None = 0
    sample_bytes: int | None = 0
    steps: Histogram = field(default_factory=Histogram)
    later_stalls: Histogram = field(default_factory=Histogram)
    arrivals: BatchArrivals = field(default_factory=BatchArrivals)
    silences: list[tuple[float, float]] = field(default_factory=list)  # the starts and ends of very long stalls
    seconds: float = 0
    compute_seconds: float = 0
    stall_seconds: float = 0
    first_stall_seconds: float = 0
    later_seconds: float = 0
    later_compute_seconds: float = 0
    stall_cpu_seconds: float = 0  # of the thread that steps, while it asked for batches
    stall_process_seconds: float = 0  # of all its threads
    last_stall_seconds: float = 0  # after the last step, until the loader said that it had ended
    step_cpu_seconds: float = 0  # that the emulated step itself used

    def add_step(self, stall: float, compute: float, seconds: float) -> None:
        """`seconds` is all that the step took, with its stall and with any time by which it ended late."""
        if self.steps.count:
            self.later_stalls.add(stall)
            self.later_seconds += seconds
            self.later_compute_seconds += compute
            self.arrivals.note(self.seconds + stall, self.later_seconds, self.later_compute_seconds)
            if stall >= SILENT_SECONDS and len(self.silences) < MOST_SILENCES:
                self.silences.append((self.seconds, self.seconds + stall))
        else:
            self.first_stall_seconds = stall
        self.steps.add(compute)
        self.seconds += seconds
        self.compute_seconds += compute
        self.stall_seconds += stall

    @property
    def utilisation(self) -> float | None:
        return self.later_compute_seconds / self.later_seconds if self.later_seconds else None

    def breakdown(self) -> TimeBreakdown:
        loading = self.arrivals.loading_seconds(self.compute_seconds, self.first_stall_seconds)
        return TimeBreakdown(
            compute_seconds=self.compute_seconds,
            late_seconds=max(0, self.seconds - self.compute_seconds - self.stall_seconds),
            stall_seconds=self.stall_seconds,
            first_stall_seconds=self.first_stall_seconds,
            longest_stall_seconds=self.stall_seconds,
            loading_seconds=loading,
            sustained_seconds=max(self.compute_seconds / self.utilisation, loading)
            if self.utilisation
            else self.seconds,
        )


def _own_work(drive: Drive, breakdown: TimeBreakdown, usage: Usage, cpu_seconds: float) -> str | None:
    """Finish the sentence on the wait, if the loader computed through it or waited for a core."""
    stall = drive.stall_seconds
    if drive.stall_cpu_seconds > stall / 2:
        return (
            f"and for {min(drive.stall_cpu_seconds / stall, 1):.0%} of that the loader computed on the "
            "steps' own thread. Move that work to workers that run ahead, or make it cheaper."
        )
    core_wait = max(0, usage.own_core_wait_seconds - breakdown.late_seconds)
    if drive.stall_process_seconds + core_wait > stall / 2 and not usage.workers:
        return "while the loader's threads computed or waited for a core. Let more run ahead, or do less a sample."
    cores = min(usable_cores(), core_quota())
    if cpu_seconds >= SATURATED * cores * drive.seconds:
        return f"and the loader kept all of its cores ({cores:g}) busy. Use more, or do less a sample."
    # A worker and this process hand each batch over, and one often waits while the other computes.
    own = max(0, usage.own_cpu_seconds - drive.step_cpu_seconds) + core_wait
    needed = max(breakdown.loading_seconds, stall)
    if (wanted := own + usage.busiest_worker_seconds) >= _BUSY * needed:
        return (
            f"and the loader had or wanted a core for {min(wanted / needed, 1):.0%} of the time that it needed. "
            "Try more workers, if there are idle cores for them, or do less for each sample."
        )
    return None


def _judge(
    drive: Drive, breakdown: TimeBreakdown, train: Document, usage: Usage, cpu_seconds: float
) -> tuple[str, str]:
    outages = train["outages"]
    sustained = 100 * breakdown.compute_seconds / breakdown.sustained_seconds
    if sustained >= _WELL_FED_PERCENT:
        return (
            "compute",
            f"The loader kept up: steps computed for {share(train, 'compute_seconds')} of the time. "
            "To find its limit, shorten them.",
        )
    for_data = breakdown.sustained_seconds - breakdown.compute_seconds - breakdown.late_seconds
    if breakdown.late_seconds > 2 * for_data:
        return "client", (
            f"Steps ended late, which took {share(train, 'late_seconds')} of the time: they waited for a core or for "
            "the loader's threads, or counting a batch outlasted them. Try an idle host, or a longer step."
        )
    waited = f"Steps waited for data for {share(train, 'stall_seconds')} of the time"
    if own_work := _own_work(drive, breakdown, usage, cpu_seconds):
        return "client", f"{waited}, {own_work}{head_start(train, unseen_loader=True)}"
    if sum(one["seconds"] for one in outages) > for_data / 2:
        return "storage", f"{waited}. {describe_outages(outages, 'the loader')}"
    return "storage", (
        f"{waited}, and the loader used only {cpu_seconds / drive.seconds:.0%} of a core. So it was waiting too: for "
        "its storage, unless it sleeps or waits for something else. Try more workers or more reads at once."
        + head_start(train, unseen_loader=True)
    )


def stress_document(drive: Drive, usage: Usage) -> Document:
    """`drive` has at least one step."""
    seconds = drive.seconds
    cpu_seconds = max(usage.cpu_seconds - drive.step_cpu_seconds, 0)
    breakdown = drive.breakdown()
    train: Document = {
        "samples": drive.samples,
        "sample_bytes": drive.sample_bytes,
        "steps": drive.steps.count,
        "samples_per_second": None if drive.samples is None else breakdown.rate(drive.samples),
        **breakdown.figures(drive.utilisation),
        "last_stall_seconds": drive.last_stall_seconds,
        "step_stall_seconds": spread([drive.later_stalls]),
        "step_seconds": spread([drive.steps]),
    }
    unseen = io_section([], None, None, 0, direct=False, counted=False)
    outages = find_outages([Timeline(drive.unix_seconds, silences={"train": drive.silences})], "train", unseen, train)
    train["outages"] = outages
    bound, text = _judge(drive, breakdown, train, usage, cpu_seconds)
    warnings = []
    if seconds < BRIEF_SECONDS:
        text += f" A run of {format_seconds(seconds)} is too short to rely on: take more steps."
    if drive.samples is None:
        warnings.append("The samples in a batch could not be counted. Pass samples_in, a function that counts them.")
    if train["au_percent"] and drive.first_stall_seconds > MOST_HIDDEN * seconds:
        warnings.append(
            f"Waiting for the first batch took {share(train, 'first_stall_seconds')} of the time, "
            "and AU leaves that out."
        )
    if outages and bound != "client":
        warnings.append(describe_outages(outages, "the loader"))
    if drive.last_stall_seconds > max(seconds / 10, BRIEF_SECONDS):
        warnings.append(f"The loader took {format_seconds(drive.last_stall_seconds)} to end, which is left out.")
    if usage.strangers:
        warnings.append(f"{usage.strangers} of the processes that count as the loader's were running before the call.")
    return {
        "schema": SCHEMA,
        "status": "ok",
        "error": None,
        "started": datetime.fromtimestamp(drive.unix_seconds, UTC).isoformat(timespec="seconds"),
        "workload": None,
        "ranks": 1,
        "hosts": 1,
        "accelerators": 1,
        "train": train,
        "io": unseen,
        "loader": {
            "cpu_seconds": cpu_seconds,
            "workers": usage.workers,
            "peak_memory_bytes": usage.peak_memory_bytes,
            "memory_growth_bytes": usage.memory_growth_bytes,
        },
        "verdict": {"bound": bound, "text": text},
        "warnings": warnings,
    }
