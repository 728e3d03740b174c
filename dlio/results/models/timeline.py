"""A run over time, and what its profilers left."""

from dlio.documents import Model, means


class Span(Model):
    """A stretch of the run on rank 0."""

    name: str = means("`epoch`, `evaluation`, `checkpoint` or `profiler`.")
    start_seconds: float = means("When it began, on the timeline.")
    end_seconds: float = means("When it ended, on the timeline.")


class Timeline(Model):
    """The time from the first epoch's start to the last one's end, with all pauses, in at most 200 intervals."""

    unix_seconds: float | None = means("When it begins, by rank 0's clock.")
    interval_seconds: float = means("The length of each interval, which is about 50 ms in a short run.")
    seconds: list[float] = means("The end of each interval. The lists of rates and batches have a value for each.")
    samples_per_second: list[float] = means(
        "Throughput over all ranks. A step's samples are spread over the step and the wait before it."
    )
    bytes_per_second: list[float] | None = means(
        "Reading over all ranks. A request's bytes are spread over the time since the one before it ended."
    )
    queued_batches: list[float] | None = means(
        "Batches that were ready and not yet taken, as a mean over ranks. The queue is sampled 4 to 40 times a second."
    )
    least_queued_batches: list[float] | None = means("The ready batches of the rank with the fewest.")
    spans: list[Span] = means("The first 3,000 epochs and pauses, in the order in which they ended.")


class DarshanCounts(Model):
    """Darshan's POSIX counters, summed over the training files and the ranks."""

    logs: list[str] = means("The paths of Darshan's logs.")
    partial: bool | None = means(
        "Whether it ran out of records. dlio gives it one for each file, up to 131,072 a rank, unless "
        "`DARSHAN_CONFIG_PATH` is set.",
        default=None,
    )
    bytes_read: int | None = means("`POSIX_BYTES_READ`.", default=None)
    reads: int | None = means("`POSIX_READS`.", default=None)
    opens: int | None = means("`POSIX_OPENS`.", default=None)
    sequential_reads: int | None = means("`POSIX_SEQ_READS`.", default=None)
    reading_seconds: float | None = means("`POSIX_F_READ_TIME`.", default=None)
    metadata_seconds: float | None = means("`POSIX_F_META_TIME`.", default=None)


class ProfilerOutput(Model):
    """What `workflow.profiling` left."""

    folder: str = means("This run's folder, below `profiling.logdir`.")
    trace: str | None = means("The file to open in Perfetto.", default=None)
    clock_error_seconds: float | None = means(
        "The most by which a rank's spans may have been off rank 0's clock when it was set. It is 0 on one host.",
        default=None,
    )
    scalars: str | None = means("The path of TensorBoard's events.", default=None)
    darshan: DarshanCounts | None = means("Darshan's counts, if it ran.", default=None)
