"""What was read, and from where."""

from dlio.documents import Model, means
from dlio.results.models.steps import HistogramBins, Spread


class DatasetSize(Model):
    """The files that were read."""

    files: int = means("How many there are.")
    samples: int = means("In all of them.")
    bytes: int = means("That they take.")
    file_system: str | None = means("Its type, or an object store's scheme.")


class Indexing(Model):
    """Finding and indexing the files, which is off the clock."""

    seconds: float | None = means("How long it took.", default=None)
    bytes_read: int | None = means("By all ranks.", default=None)
    retries: int | None = means("Requests to an object store that were made again.", default=None)


class Origin(Model):
    """Where the bytes came from. The kernel tells this even of someone else's loader."""

    device_bytes_read: int | None = means("What the kernel fetched from a device.", default=None)
    network_bytes_read: int | None = means("What the hosts fetched from a [network mount](network.md).", default=None)
    cached_percent: float | None = means("The share of `bytes_read` that came from memory.", default=None)
    cached_from: str | None = means("[How that is known](results.md#the-page-cache).", default=None)
    cached_unknown_because: str | None = means("Why it is not.", default=None)
    unwritten_percent: float | None = means(
        "The share of the dataset that is holes, or was allocated and never written.", default=None
    )
    device_amplification: float | None = means(
        "`device_bytes_read` over what the delivered samples take on the storage.", default=None
    )


class Io(Origin):
    """The reading during the epochs. A framework's loader hides its requests, so their figures are then `null`."""

    bytes_read: int | None = means("Counted at each system call or request.", default=None)
    bytes_per_second: float | None = means("Those bytes, over all the time in which they could move.", default=None)
    reads: int | None = means("Read requests.", default=None)
    opens: int | None = means("Files opened.", default=None)
    retries: int | None = means("Requests to an object store that failed and were made again.", default=None)
    read_amplification: float | None = means(
        "`bytes_read` over what the delivered samples take on the storage. A warning comes at 1.5.", default=None
    )
    read_seconds: Spread = means("One read.", factory=Spread)
    open_seconds: Spread = means("One open.", factory=Spread)
    read_histogram: HistogramBins | None = means("The reads' times, as in `step_histogram`.", default=None)
    open_histogram: HistogramBins | None = means("The opens' times.", default=None)
    active_seconds: float | None = means(
        "In which reading or decoding was under way, on the rank with the most.", default=None
    )
    reading_seconds: float | None = means(
        "In reads. This and the next five are summed over threads and ranks.", default=None
    )
    opening_seconds: float | None = means("In opens.", default=None)
    decode_seconds: float | None = means("Decoding.", default=None)
    preprocess_seconds: float | None = means("Preprocessing.", default=None)
    queued_seconds: float | None = means("In which a batch was ready and waiting.", default=None)
    queue_full_seconds: float | None = means("In which the next reads waited for room.", default=None)
    queue_peak_bytes: int | None = means("The most that any rank had queued and in flight.", default=None)


class Collective(Model):
    """Reads that one rank made for its group."""

    groups: list[list[int]] = means("The ranks of each group.")
    readers: list[list[int]] = means("For each epoch that read, the rank that read for each group.")
    bytes_read: int = means("By those ranks.")
    bytes_sent: int = means("To the others.")
    send_seconds: float = means("Summed over readers.")
    requests_before_merging: int = means("That the ranks asked for.")
    requests_after_merging: int = means("That were made, before `reader.transfer_size` cut them.")


class Mpiio(Model):
    """How MPI-IO read."""

    collective: bool = means("Whether the collective call was used.")
    hints: dict[str, str] | None = means("Those that the library says are in effect.")
