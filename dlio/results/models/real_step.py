"""The figures of a step that runs a real network."""

from dlio.documents import Model, means


class Latency(Model):
    """The time of each full batch on the device, without the wait for data, in seconds."""

    mean: float = means("The mean time.")
    stdev: float = means("The standard deviation.")
    min: float = means("The shortest time.")
    p50: float = means("The median time.")
    p90: float = means("The 90th percentile.")
    p95: float = means("The 95th percentile.")
    p99: float = means("The 99th percentile.")
    max: float = means("The longest time.")


class BatchThroughput(Model):
    """The figures as DLBS defines them."""

    effective_batch: int = means("The batch of all ranks together.")
    batch_seconds: float = means("The mean time that it took, with any wait for data.")
    throughput: float = means("`effective_batch` over `batch_seconds`.")
    step_seconds: list[float] = means("The latencies of rank 0's first 1,000 full batches, in order.")


class TrimmedLatency(Model):
    """The figures as DLI defines them."""

    latency_seconds: float = means("The median, without times beyond three standard deviations.")
    fps: float = means("The batch size over that latency. With `model.requests`, samples over the wall time.")


class RankModel(Model):
    """One rank's copy of the network."""

    device: str = means("Where it ran.")
    last_loss: float | None = means("The loss of its last timed step.")
    weights_crc32: int | None = means("The checksum of its trainable weights at the end.")


class RealStepFigures(Model):
    """What ran, and how fast."""

    name: str | None = means("The workload's `model.name`.")
    framework: str | None = means("The framework that ran the network.")
    framework_version: str = means("The framework's version.")
    framework_build: str | None = means(
        "For Caffe, Caffe2 and MXNet: the fork that ran, and what it was compiled with.", default=None
    )
    python: str | None = means("The worker's Python and its version, or `null` with no worker.", default=None)
    phase: str | None = means("`training` or `inference`.")
    parameters: int | None = means("The number of trainable values.")
    input_shape: list[int] = means("The shape of one sample.")
    precision: str | None = means(
        "The workload's `model.precision`. Null for a TensorRT engine's file, unless that was set."
    )
    device: str = means("Rank 0's device.")
    device_name: str | None = means("That device's model.")
    threads: int | None = means("Rank 0's threads for the step, or `null` where the framework chose.")
    first_loss: float | None = means(
        "The loss of the first timed step, as a mean over ranks. It is `null` in inference, or if it is not finite."
    )
    last_loss: float | None = means("The loss of the last timed step, in the same way.")
    weights_equal: bool | None = means("Whether all ranks ended with the same trainable weights.")
    per_rank: list[RankModel] = means("Each rank.")
    latency_seconds: Latency | None = means("The time of a full batch, over all ranks.", default=None)
    latency_profile: list[float] | None = means(
        "Those times, sorted and cut into up to 50 equal parts: the mean of each.", default=None
    )
    dlbs: BatchThroughput | None = means("Figures to set beside DLBS's.", default=None)
    dli: TrimmedLatency | None = means("Figures to set beside DLI's.", default=None)
