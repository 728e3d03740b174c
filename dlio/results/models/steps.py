"""The figures of the steps, and the parts that several sections share."""

from collections.abc import Sequence

from dlio.documents import Model, means

HistogramBins = list[tuple[float, float, int]]


class Spread(Model):
    """The times of single calls or steps, in seconds. Percentiles are within 0.8%."""

    mean: float | None = means("The mean time.", default=None)
    p50: float | None = means("The median time.", default=None)
    p99: float | None = means("The 99th percentile.", default=None)
    max: float | None = means("The longest time.", default=None)


class Outage(Model):
    """A time in which the storage did not answer."""

    started: str = means("When it began, in UTC.")
    start_seconds: float | None = means("When it began, on the timeline.")
    seconds: float = means("How long it lasted.")


class Times(Model):
    """Where the time of some epochs went."""

    steps: int = means("The steps of the rank that took the most.")
    samples_per_second: float | None = means(
        "Samples over the sum of `seconds` and `off_clock_loading_seconds`. Every rate is taken over that time."
    )
    seconds: float | None = means(
        "From the first read to the end of the last step on the slowest rank, without checkpoints. It is the sum of "
        "the compute, late, stall and sync times, each of which is a mean over ranks."
    )
    compute_seconds: float | None = means(
        "The time in steps. An emulated step counts for the time that it was asked to take."
    )
    late_seconds: float | None = means("The time by which steps ended late.", default=None)
    stall_seconds: float | None = means("The wait for data.")
    sync_seconds: float | None = means("The wait for other ranks.", default=None)
    checkpoint_seconds: float | None = means("The wait for checkpoints.", default=None)
    first_stall_seconds: float | None = means(
        "The part of `stall_seconds` that was the wait for each epoch's first batch.", default=None
    )
    longest_stall_seconds: float | None = means(
        "The longest wait for data of any rank, summed over steps. The other ranks spend it in `sync_seconds`.",
        default=None,
    )
    loading_seconds: float | None = means(
        "The time that the slowest rank's readers needed to read, decode and preprocess the samples that were taken.",
        default=None,
    )
    off_clock_loading_seconds: float | None = means(
        "The time in which the readers went on during checkpoints, and after the last step of a timed run.",
        default=None,
    )
    au_percent: float | None = means(
        "Accelerator utilisation, [as MLPerf Storage defines it](verdicts.md#three-utilisations)."
    )
    sustained_au_percent: float | None = means("The AU that a long run would reach.", default=None)
    goodput_percent: float | None = means("Compute time over all of the wall time, checkpoints included.", default=None)
    step_seconds: Spread = means("One step's compute time.")


class Steps(Times):
    """What all ranks took in some epochs."""

    samples: int = means("The samples that reached a step.")
    samples_dropped: int = means("The samples that `reader.drop_last` or `train.total_training_steps` left out.")
    sample_bytes: int = means("The size of the samples that reached a step. A CSV sample counts as its float64 values.")
    empty_steps: int = means("Steps, over all ranks, in which a rank had no batch.")
    samples_skipped: int = means("The damaged samples that `reader.on_error=skip` passed over.", default=0)


class TrainEpoch(Steps):
    """One epoch, or in a [long run](long-runs.md#what-the-result-keeps) several in a row."""

    bytes_per_second: float | None = means("The rate of reading in this epoch.")
    merged: int = means("The number of epochs that this entry stands for.", default=1)
    end_seconds: float | None = means("When it ended, on the timeline.", default=None)


class SkippedSample(Model):
    """A damaged sample."""

    id: int | None = means("Its number in the dataset, or `null` for a file that could not be indexed.")
    reason: str = means("Its file, the offset, and what is wrong there.")


class Train(Steps):
    """All epochs of training."""

    epoch_count: int | None = means("The epochs that were begun.", default=None)
    epochs: Sequence[TrainEpoch] = means("Each epoch by itself, unless there are too many.")
    step_histogram: HistogramBins = means(
        "The steps' times as `[from, to, count]` in seconds. A power of two has four bins, and empty ones are left "
        "out.",
        factory=list,
    )
    first_skipped: list[SkippedSample] = means("Up to ten of the samples that were skipped.", factory=list)
    outages: list[Outage] = means("[Times in which the storage did not answer](verdicts.md#outages).", factory=list)
