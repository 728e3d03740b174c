"""The replay of a job's trace."""

from dlio.documents import Model, means
from dlio.results.models.steps import HistogramBins, Spread


class RecordedJob(Model):
    """The calls on data that a trace has, and the files that they need."""

    kind: str = means("What wrote the trace: `dlio`, `dftracer`, `darshan` or `strace`.")
    ranks: int = means("The job's ranks that made such calls.")
    threads: int = means("Its threads that did, over all of its processes.")
    lanes: int = means("The threads that replay them. One takes those of the job that followed each other.")
    calls: int = means("The calls to repeat.")
    seconds: float = means("From the start of the first to the end of the last.")
    call_seconds: float | None = means("The time in them, summed over threads.")
    bytes_read: int = means("The bytes that they read.")
    bytes_written: int = means("The bytes that they wrote.")
    cached_percent: float | None = means("The share of its reads that came from memory, where known.", default=None)
    files: int = means("The files that were there before the job, and have to be made.")
    file_bytes: int = means("The bytes written to make them. A file that the job never opened is a hole.")


class ReplayingRank(Model):
    """One rank's part in the replay."""

    rank: int = means("The rank's number.")
    host: str = means("Where it ran.")
    seconds: float = means("Its own time.")
    bytes_read: int = means("The bytes that it read.")
    bytes_written: int = means("The bytes that it wrote.")
    cpu_seconds: float = means("Its CPU time during the replay.")
    peak_rss_bytes: int = means("Its peak resident memory.")


class ReplayTimeline(Model):
    """The replay in at most 200 intervals."""

    seconds: list[float] = means("The end of each interval.")
    read_bytes_per_second: list[float] = means("Reading over all ranks.")
    write_bytes_per_second: list[float] = means("Writing over all ranks.")
    behind_seconds: list[float] | None = means("How far the last thread was behind the job.")


class Replay(Model):
    """Bytes and counts are summed over threads and ranks."""

    job: RecordedJob = means("What the trace holds.")
    folder: str = means("Where the files were.")
    file_system: str | None = means("The type of that folder's file system.")
    make_seconds: float = means("The time to make the files, flush them and evict them, which is off the clock.")
    speed: float = means("The `replay.speed`.")
    seconds: float = means("From the moment that all ranks start until the last call has ended.")
    behind_seconds: float | None = means(
        "`seconds` less `job.seconds` over `speed`: negative if the replay ended early. It is `null` at speed 0, and "
        "if the replay did not reach its end."
    )
    call_behind_seconds: Spread = means("How much later than in the job, at that speed, a call began, or 0.")
    late_seconds: float = means("The most that a thread lost between its calls, or while its process did not run.")
    evict_seconds: float = means("The time to evict files that the job came back to, summed over threads.", default=0.0)
    flush_seconds: float = means("The time after the last call until all writes were on the storage.", default=0.0)
    calls: int = means("The trace's calls that were made.")
    calls_per_second: float = means("`calls` over `seconds`.")
    call_seconds: float = means("The time in them, summed over threads.")
    waited_seconds: float = means("The time in which threads waited for a call of another's, summed over threads.")
    calls_differed: int = means("Calls that failed where the job's succeeded, or the reverse, or moved other bytes.")
    calls_skipped: int = means("Calls that were not made, since their file could not be opened.")
    bytes_read: int = means("The bytes read.")
    read_bytes_per_second: float = means("`bytes_read` over `seconds`.")
    reads: int = means("The number of read requests.")
    read_seconds: Spread = means("The time of one.")
    read_histogram: HistogramBins = means("Those times as `[from, to, count]` in seconds.")
    bytes_written: int = means("The bytes written.")
    write_bytes_per_second: float = means("`bytes_written` over `seconds` and `flush_seconds` together.")
    writes: int = means("The number of write requests.")
    write_seconds: Spread = means("The time of one.")
    write_histogram: HistogramBins = means("Those times, in the same form.")
    syncs: int = means("The calls of fsync and fdatasync.")
    sync_seconds: Spread = means("The time of one.")
    opens: int = means("The opens.")
    opens_per_second: float = means("`opens` over `seconds`.")
    open_seconds: Spread = means("The time of one.")
    metadata_calls: int = means("All other calls: close, stat, list, rename and the like.")
    metadata_calls_per_second: float = means("`metadata_calls` over `seconds`.")
    metadata_seconds: Spread = means("The time of one.")
    cached_percent: float | None = means("The share of `bytes_read` that was not fetched. A warning comes above 5%.")
    device_bytes_read: int | None = means("The bytes that the kernel fetched from a device.")
    network_bytes_read: int | None = means("The bytes that the hosts fetched from a [network mount](network.md).")
    timeline: ReplayTimeline = means("The rates over time.")
    per_rank: list[ReplayingRank] = means("Each rank.")
