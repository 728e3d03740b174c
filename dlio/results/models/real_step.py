"""The figures of a step that runs a real network."""

from dlio.documents import Model, means


class Latency(Model):
    """The time of each full batch on the device, without the wait for data, in seconds."""

    mean: float = means("The mean.")
    stdev: float = means("The standard deviation.")
    min: float = means("The shortest.")
    p50: float = means("The median.")
    p90: float = means("The 90th percentile.")
    p95: float = means("The 95th.")
    p99: float = means("The 99th.")
    max: float = means("The longest.")


class BatchThroughput(Model):
    """The figures as DLBS defines them."""

    effective_batch: int = means("The batch of all ranks together.")
    batch_seconds: float = means("The mean time that it took, with any wait for data.")
    throughput: float = means("Their quotient.")
    step_seconds: list[float] = means("The latencies of rank 0's first 1,000 full batches, in order.")


class TrimmedLatency(Model):
    """The figures as DLI defines them."""

    latency_seconds: float = means("The median, without times beyond three standard deviations.")
    fps: float = means("The batch over that. With `model.requests`, samples over the wall time.")


class RankModel(Model):
    """One rank's copy of the network."""

    device: str = means("Where it ran.")
    last_loss: float | None = means("Of its last timed step.")
    weights_crc32: int | None = means("Of its trainable weights at the end.")


class RealStep(Model):
    """What ran, and how fast."""

    name: str | None = means("`model.name`.")
    framework: str | None = means("That ran it.")
    framework_version: str = means("Its version.")
    phase: str | None = means("`training` or `inference`.")
    parameters: int | None = means("Trainable values.")
    input_shape: list[int] = means("Of one sample.")
    precision: str = means("`model.precision`.")
    device: str = means("Rank 0's.")
    device_name: str | None = means("Its model.")
    threads: int | None = means("Rank 0's, or `null` where the framework chose.")
    first_loss: float | None = means(
        "Of the first timed step, as a mean over ranks. It is `null` in inference, or if it is not finite."
    )
    last_loss: float | None = means("The same, of the last.")
    weights_equal: bool | None = means("Whether all ranks ended with the same trainable weights.")
    per_rank: list[RankModel] = means("Each rank.")
    latency_seconds: Latency | None = means("Over all ranks.", default=None)
    latency_profile: list[float] | None = means(
        "Those times, sorted and cut into up to 50 equal parts: the mean of each.", default=None
    )
    dlbs: BatchThroughput | None = means("To set beside DLBS's figures.", default=None)
    dli: TrimmedLatency | None = means("To set beside DLI's figures.", default=None)
