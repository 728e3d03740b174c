"""What was read, and from where."""

from dlio.documents import Model, means
from dlio.results.models.steps import HistogramBins, Spread


class PassedOver(Model):
    """What lies under the data folder and is not read. `dlio inspect` says what it is."""

    files: int = means("Labels, sidecars, other splits, leftovers, unknown files and those beyond the count asked for.")
    bytes: int = means("Their size, and that of the arrays, columns and members of the data files that are not read.")


class DatasetSize(Model):
    """The files that were read."""

    files: int = means("The number of files.")
    samples: int = means("The number of samples in them.")
    bytes: int = means("The size of the files.")
    file_system: str | None = means("The type of their file system, or an object store's scheme.")
    passed_over: PassedOver | None = means("What was not read.", default=None)


class Indexing(Model):
    """Finding and indexing the files, which is off the clock."""

    seconds: float | None = means("How long it took.", default=None)
    bytes_read: int | None = means("The bytes that all ranks read for it.", default=None)
    retries: int | None = means("Requests to an object store that were made again.", default=None)


class Origin(Model):
    """Where the bytes came from. The kernel tells this even of someone else's loader."""

    device_bytes_read: int | None = means("The bytes that the kernel fetched from a device.", default=None)
    network_bytes_read: int | None = means(
        "The bytes that the hosts fetched from a [network mount](network.md).", default=None
    )
    cached_percent: float | None = means("The share of `bytes_read` that came from memory.", default=None)
    cached_from: str | None = means("[How `cached_percent` is known](results.md#the-page-cache).", default=None)
    cached_unknown_because: str | None = means("Why `cached_percent` is `null`.", default=None)
    unwritten_percent: float | None = means(
        "The share of the dataset that is holes, or was allocated and never written.", default=None
    )
    device_amplification: float | None = means(
        "`device_bytes_read` over what the delivered samples take on the storage.", default=None
    )


class Io(Origin):
    """The reading during the epochs. A framework's loader hides its requests, so their figures are then `null`."""

    bytes_read: int | None = means("The bytes read, counted at each system call or request.", default=None)
    bytes_per_second: float | None = means("`bytes_read` over all the time in which data could move.", default=None)
    reads: int | None = means("The number of read requests.", default=None)
    opens: int | None = means("The number of times that a file was opened.", default=None)
    opens_per_second: float | None = means("`opens` over the same time as `bytes_per_second`.", default=None)
    metadata_calls: int | None = means(
        "The other [metadata calls](long-runs.md#metadata-rates) on those files: `stat` and `close`.", default=None
    )
    metadata_calls_per_second: float | None = means("`metadata_calls` over that time.", default=None)
    retries: int | None = means("Requests to an object store that failed and were made again.", default=None)
    read_amplification: float | None = means(
        "`bytes_read` over what the delivered samples take on the storage. A warning comes at 1.5.", default=None
    )
    read_seconds: Spread = means("The time of one read request.", factory=Spread)
    open_seconds: Spread = means("The time of one open.", factory=Spread)
    read_histogram: HistogramBins | None = means(
        "The reads' times, in the form of `train.step_histogram`.", default=None
    )
    open_histogram: HistogramBins | None = means(
        "The opens' times, in the form of `train.step_histogram`.", default=None
    )
    active_seconds: float | None = means(
        "The time in which reading or decoding was under way, on the rank with the most.", default=None
    )
    reading_seconds: float | None = means("The time in reads, summed over threads and ranks.", default=None)
    opening_seconds: float | None = means("The time in opens, summed over threads and ranks.", default=None)
    decode_seconds: float | None = means("The time in decoding, summed over threads and ranks.", default=None)
    preprocess_seconds: float | None = means("The time in preprocessing, summed over threads and ranks.", default=None)
    queued_seconds: float | None = means(
        "The time in which a batch was ready and waiting, summed over ranks.", default=None
    )
    queue_full_seconds: float | None = means(
        "The time in which the next reads waited for room in the queue, summed over ranks.", default=None
    )
    queue_peak_bytes: int | None = means("The most that any rank had queued and in flight.", default=None)


class Collective(Model):
    """Reads that one rank made for its group."""

    groups: list[list[int]] = means("The ranks of each group.")
    readers: list[list[int]] = means("For each of the first 1,000 epochs that read, the rank that read for each group.")
    bytes_read: int = means("The bytes that those ranks read.")
    bytes_sent: int = means("The bytes that they sent to the other ranks.")
    send_seconds: float = means("The time in sending, summed over readers.")
    requests_before_merging: int = means("The requests that the ranks asked for.")
    requests_after_merging: int = means(
        "The requests that were left after merging, before `reader.transfer_size` cut them."
    )


class Mpiio(Model):
    """How MPI-IO read."""

    collective: bool = means("Whether the collective call was used.")
    hints: dict[str, str] | None = means("The hints that the MPI library says are in effect.")
