"""The writes and restores of checkpoints."""

from dlio.documents import Model, means
from dlio.results.models.steps import Outage, Spread


class Transfer(Model):
    """One write or restore, timed by its slowest rank; or in a long run several in a row, under the last name."""

    name: str = means("The checkpoint's name.")
    bytes: int = means("The size of its tensors.")
    seconds: float = means("How long it took.")
    bytes_per_second: float | None = means("`bytes` over `seconds`.")
    merged: int = means("The number of writes or restores that this entry stands for.", default=1)


class Restore(Transfer):
    """One restore."""

    cached_percent: float | None = means("The share that came from memory.")
    device_bytes_read: int | None = means("The bytes that the kernel fetched from a device.")
    network_bytes_read: int | None = means("The bytes that the hosts fetched from a network mount.", default=None)


class StepSubset(Model):
    """Some of the steps of a training with asynchronous checkpoints."""

    steps: int = means("The number of these steps, as a mean over ranks.")
    seconds: float = means("The time that they took.")
    samples_per_second: float | None = means("Their throughput, over all ranks.")
    stall_seconds_per_step: float | None = means("The mean wait for data.")
    au_percent: float | None = means("Their AU.")


class BackgroundWriteCost(Model):
    """What writing in the background cost the training."""

    during_writes: StepSubset = means("The steps that ran beside a write.")
    between_writes: StepSubset = means("The steps that ran while nothing was being written.")
    slowdown_percent: float | None = means("How much lower the samples a second were during writes.")
    drain_seconds: float | None = means("The wait for a write after training ended, and before `train.between_epochs`.")


class Checkpoints(Model):
    """Only checkpoints that every rank finished count. Bytes are those of the tensors, over all ranks."""

    folder: str | None = means("Where the checkpoints are.", default=None)
    file_system: str | None = means("The type of that folder's file system, or an object store's scheme.", default=None)
    durable: bool | None = means(
        "Whether a write's time includes reaching a device. It is false with `checkpoint.fsync=false` or on tmpfs.",
        default=None,
    )
    count: int = means("The number of checkpoints written.")
    bytes_per_checkpoint: int | None = means("The size of one checkpoint.")
    whole_ranks: int | None = means("The ranks of the whole job, of which this run may emulate a part.")
    subset: bool = means("Whether the whole job has more ranks than this run.")
    bytes_written: int = means("The size of all writes.")
    write_seconds: float | None = means("The time of all writes, each timed by its slowest rank.")
    write_bytes_per_second: float | None = means("`bytes_written` over `write_seconds`.")
    write_request_seconds: Spread = means(
        "The time of one write request, with any wait for earlier bytes to reach the storage.", factory=Spread
    )
    fsync_seconds: Spread = means("The time of one file's fsync. An object store has none.", factory=Spread)
    read_count: int = means("The number of restores.")
    bytes_read: int = means("The size of all restores.")
    read_request_bytes: int | None = means(
        "What their requests brought, with framing and with what was read twice. The live file adds up to this.",
        default=None,
    )
    read_seconds: float | None = means("The time of all restores.")
    read_bytes_per_second: float | None = means("`bytes_read` over `read_seconds`.")
    read_request_seconds: Spread = means("The time of one read request of a restore.", factory=Spread)
    opens: int | None = means("The times that a tensors' file was opened, to write or to restore it.", default=None)
    opens_per_second: float | None = means("`opens` over the time of all writes and restores.", default=None)
    cached_percent: float | None = means("The share of the restores that came from memory. A warning comes above 5%.")
    device_bytes_read: int | None = means("The bytes that the kernel fetched from a device for the restores.")
    network_bytes_read: int | None = means(
        "The bytes that the hosts fetched from a [network mount](network.md) for the restores.", default=None
    )
    blocked_seconds: float | None = means(
        "How long training stood still. With `asynchronous.drain_seconds` it makes `train.checkpoint_seconds`."
    )
    asynchronous: BackgroundWriteCost | None = means(
        "What the writes cost the training, with `checkpoint.asynchronous`."
    )
    removed: int = means("Checkpoints that `checkpoint.keep_last` removed.")
    remove_seconds: float | None = means("The time to remove old and replaced checkpoints.")
    retries: int = means("Requests to an object store that were made again.")
    outages: list[Outage] = means(
        "Times of 1.5 s or more in which the folder's file system did not answer.", factory=list
    )
    writes: list[Transfer] = means("Each write.")
    reads: list[Restore] = means("Each restore.")
