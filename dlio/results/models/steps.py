"""The figures of the steps, and the parts that several sections share."""

from collections.abc import Sequence

from dlio.documents import Model, means

HistogramBins = list[tuple[float, float, int]]


class Spread(Model):
    """The times of single calls or steps, in seconds. Percentiles are within 0.8%."""

    mean: float | None = means("The mean.", default=None)
    p50: float | None = means("The median.", default=None)
    p99: float | None = means("The 99th percentile.", default=None)
    max: float | None = means("The longest.", default=None)


class Outage(Model):
    """A time in which the storage did not answer."""

    started: str = means("In UTC.")
    start_seconds: float | None = means("On the timeline.")
    seconds: float = means("How long it lasted.")


class Times(Model):
    """Where the time of some epochs went."""

    steps: int = means("Steps of the rank with the most.")
    samples_per_second: float | None = means("Over `seconds` and `off_clock_loading_seconds`, as every rate is.")
    seconds: float | None = means(
        "From the first read to the end of the last step on the slowest rank, without checkpoints. The next four "
        "fields add up to it, and each is the mean over ranks."
    )
    compute_seconds: float | None = means("In steps. An emulated step counts for the time that it was asked to take.")
    late_seconds: float | None = means("By which steps ended late.", default=None)
    stall_seconds: float | None = means("Waiting for data.")
    sync_seconds: float | None = means("Waiting for other ranks.", default=None)
    checkpoint_seconds: float | None = means("Waiting for checkpoints.", default=None)
    first_stall_seconds: float | None = means(
        "The part of `stall_seconds` that was the wait for each epoch's first batch.", default=None
    )
    longest_stall_seconds: float | None = means(
        "The longest wait for data of any rank, summed over steps. The other ranks spend it in `sync_seconds`.",
        default=None,
    )
    loading_seconds: float | None = means(
        "What the slowest rank's readers needed to read, decode and preprocess the samples that were taken.",
        default=None,
    )
    off_clock_loading_seconds: float | None = means(
        "The part of the checkpoints' time in which the readers went on.", default=None
    )
    au_percent: float | None = means(
        "Accelerator utilisation, [as MLPerf Storage defines it](verdicts.md#three-utilisations)."
    )
    sustained_au_percent: float | None = means("The AU that a long run would reach.", default=None)
    goodput_percent: float | None = means("Computing over all of the wall time, checkpoints included.", default=None)
    step_seconds: Spread = means("One step's compute time.")


class Steps(Times):
    """What all ranks took in some epochs."""

    samples: int = means("Delivered to steps.")
    samples_dropped: int = means("Left out by `reader.drop_last` or `train.total_training_steps`.")
    sample_bytes: int = means("Of the delivered samples. A CSV sample counts as its float64 values.")
    empty_steps: int = means("Steps, over all ranks, in which a rank had no batch.")


class Epoch(Steps):
    """One epoch."""

    bytes_per_second: float | None = means("Read in it.")


class Train(Steps):
    """All epochs of training."""

    epochs: Sequence[Epoch] = means("Each epoch by itself.")
    step_histogram: HistogramBins = means(
        "The steps' times as `[from, to, count]` in seconds. A power of two has four bins, and empty ones are left "
        "out.",
        factory=list,
    )
    outages: list[Outage] = means("[Times in which the storage did not answer](verdicts.md#outages).", factory=list)
