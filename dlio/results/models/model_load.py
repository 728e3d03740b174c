"""The loading of a model."""

from dlio.documents import Model, means
from dlio.results.models.steps import HistogramBins, Spread


class LoadingRank(Model):
    """One rank's part in the loads."""

    rank: int = means("The rank's number.")
    host: str = means("Where it ran.")
    host_cores: int | float = means("The cores that the host's ranks may use.")
    seconds: float = means("Its own time.")
    weight_bytes: int = means("The size of its slices.")
    bytes_read: int = means("The bytes that it read.")
    cpu_seconds: float = means("Its CPU time while it loaded.")
    suspended_seconds: float = means("Stretches of over a second in which the process did not run.")
    cores_busy_percent: float | None = means("How busy the cores in its affinity mask were, with any process.")
    copy_seconds: float | None = means("The time of its copies to a GPU, summed over its threads.")
    peak_rss_bytes: int = means("Its peak resident memory, with the pages of files that it mapped.")


class LoadTimeline(Model):
    """The last load, in at most 200 intervals."""

    seconds: list[float] = means("The end of each interval.")
    bytes_per_second: list[float] = means("Reading over all ranks.")


class ModelLoad(Model):
    """Bytes and counts are summed over the ranks, and over the loads if there are several."""

    folder: str = means("Where the model is.")
    file_system: str | None = means("The type of that folder's file system, or an object store's scheme.")
    generated: bool = means("Whether dlio made the model, in this run or an earlier one.")
    generate_seconds: float | None = means("How long this run took to make it.")
    files: int = means("The model's safetensors files.")
    tensors: int = means("The tensors in them.")
    model_bytes: int = means("The size of those tensors.")
    pattern: str = means("The `model_load.pattern`.")
    odirect: bool = means("Whether the reads passed by the page cache with O_DIRECT.")
    loads: int = means("How many times every rank loaded it.")
    seconds: float = means("From the moment that all ranks start until the last has its weights, summed over loads.")
    load_seconds: Spread = means("The time of one load.")
    each_seconds: list[float] = means("The time of each load, up to the first 128.")
    weight_bytes: int = means("The size of the slices that the ranks need.")
    bytes_read: int = means("What their requests brought, or they copied from memory maps. Headers count.")
    bytes_per_second: float = means("`bytes_read` over `seconds`.")
    read_amplification: float = means("`bytes_read` over `weight_bytes`.")
    prefetched_bytes: int | None = means("What the threads of `prefetch` read besides, to fill the page cache.")
    cached_percent: float | None = means(
        "The share of the model that was in the hosts' memory as a load began. A warning comes above 5%."
    )
    device_bytes_read: int | None = means(
        "The bytes that the kernel fetched from a device. Ranks that share a page cache fetch a page once."
    )
    network_bytes_read: int | None = means("The bytes that the hosts fetched from a [network mount](network.md).")
    opens: int = means("Files that were opened.")
    opens_per_second: float = means("`opens` over `seconds`.")
    metadata_calls: int = means("The other [metadata calls](long-runs.md#metadata-rates) on those files.")
    metadata_calls_per_second: float = means("`metadata_calls` over `seconds`.")
    open_seconds: Spread = means("The time of one open.")
    reads: int = means("Read requests, or copies from a memory map.")
    read_seconds: Spread = means("The time of one of them.")
    read_histogram: HistogramBins = means("Those times as `[from, to, count]` in seconds.")
    retries: int = means("Requests to an object store that were made again.")
    timeline: LoadTimeline = means("The rate over time.")
    per_rank: list[LoadingRank] = means("Each rank.")
