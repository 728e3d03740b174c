"""The figures of the steps, from what the ranks counted. Training, evaluation and `dlio.stress` share this."""

from collections.abc import Sequence
from typing import NamedTuple

from dlio.meters.skipped import MOST_LISTED
from dlio.meters.stats import EpochStats
from dlio.results.models.steps import SkippedSample, Steps, Train, TrainEpoch
from dlio.results.spread import bins, spread
from dlio.results.time_breakdown import TimeBreakdown, utilisation_of

# For each epoch that every rank began, the counts of all ranks.
Epochs = Sequence[Sequence[EpochStats]]


def _steps_of(epoch: Sequence[EpochStats]) -> int:
    joint = epoch[0].joint
    return joint.steps if joint else max(stats.step_seconds.count for stats in epoch)


def _time_of(epoch: Sequence[EpochStats], *, overlap: bool) -> TimeBreakdown:
    joint = epoch[0].joint
    return TimeBreakdown(*joint.times) if joint else TimeBreakdown.of_epoch(epoch, overlap=overlap)


def _steps(epochs: Epochs, time: TimeBreakdown) -> Steps:
    everything = [stats for epoch in epochs for stats in epoch]
    samples = sum(stats.samples for stats in everything)
    utilisation = utilisation_of(epochs) if time.seconds else None

    def measured(seconds: float) -> float | None:
        return seconds if time.seconds else None

    steps = Steps(
        samples=samples,
        samples_dropped=sum(epoch[0].samples_dropped for epoch in epochs),
        samples_skipped=sum(stats.reading.skipped.count for stats in everything),
        sample_bytes=sum(stats.reading.sample_bytes for stats in everything),
        steps=sum(map(_steps_of, epochs)),
        empty_steps=sum(stats.empty_steps for stats in everything),
        samples_per_second=time.rate(samples) or None,
        seconds=measured(time.seconds),
        compute_seconds=measured(time.compute_seconds),
        late_seconds=measured(time.late_seconds),
        stall_seconds=measured(time.stall_seconds),
        sync_seconds=measured(time.sync_seconds),
        checkpoint_seconds=measured(time.checkpoint_seconds),
        first_stall_seconds=measured(time.first_stall_seconds),
        longest_stall_seconds=measured(time.longest_stall_seconds),
        loading_seconds=measured(time.loading_seconds),
        off_clock_loading_seconds=measured(time.off_clock_loading_seconds),
        au_percent=None,
        step_seconds=spread(stats.step_seconds for stats in everything),
    )
    if time.seconds:
        steps.goodput_percent = 100 * (time.compute_seconds / (time.seconds + time.checkpoint_seconds))
    if utilisation is not None:
        steps.au_percent = 100 * utilisation
        steps.sustained_au_percent = 100 * min(utilisation, time.compute_seconds / time.sustained_seconds)
    return steps


class StepFigures(NamedTuple):
    """A section of the result, and the account of its time, which has no unknown part."""

    train: Train
    time: TimeBreakdown


def step_figures(epochs: Epochs, *, overlap: bool, counted: bool, drain_seconds: float = 0) -> StepFigures:
    """The reads of someone else's loader are not `counted`. `drain_seconds` is the wait for a last checkpoint."""
    times = [_time_of(epoch, overlap=overlap or not counted) for epoch in epochs]
    if times:
        times[-1] = times[-1].with_drain(drain_seconds)
    whole = TimeBreakdown.total(times)
    each = []
    for epoch, time in zip(epochs, times, strict=True):
        rate = time.rate(sum(stats.reading.bytes_read for stats in epoch)) if counted else None
        own = {"bytes_per_second": rate, "merged": epoch[0].merged, "end_seconds": epoch[0].end_seconds}
        each.append(_steps([epoch], time).extended(TrainEpoch, **own))
    histogram = bins(stats.step_seconds for epoch in epochs for stats in epoch)
    skipped = {key: why for epoch in epochs for stats in epoch for key, why in stats.reading.skipped.first.items()}
    first_skipped = [SkippedSample(id=key, reason=skipped[key]) for key in list(skipped)[:MOST_LISTED]]
    train = _steps(epochs, whole).extended(Train, epochs=each, step_histogram=histogram, first_skipped=first_skipped)
    train.epoch_count = sum(epoch.merged for epoch in each)
    return StepFigures(train, whole)


def add_skipped_files(train: Train, reasons: Sequence[str]) -> None:
    """Count each file that could not be indexed as one sample of each epoch. How many it held is unknown."""
    for epoch in train.epochs:
        epoch.samples_skipped += epoch.merged * len(reasons)
        train.samples_skipped += epoch.merged * len(reasons)
    files = [SkippedSample(id=None, reason=reason) for reason in reasons[:MOST_LISTED]]
    train.first_skipped = [*files, *train.first_skipped][:MOST_LISTED]
