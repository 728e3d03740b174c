"""The requests that a KV cache served."""

from typing import Literal

from dlio.documents import Model, means
from dlio.results.models.io import Origin
from dlio.results.models.steps import HistogramBins, Spread

PageCache = Literal["bypassed", "evicted", "kept"]


class KvTimeline(Model):
    """The run in equal intervals, over all ranks."""

    seconds: list[float] = means("The end of each interval.")
    requests_per_second: list[float] = means("Requests that got their first token.")
    read_bytes_per_second: list[float] = means("Reads from the storage.")
    write_bytes_per_second: list[float] = means("Writes to the storage.")
    first_token_seconds: list[float | None] = means("The mean time to the first token.")
    hit_percent: list[float | None] = means("The share of the requested blocks that were cached.")


class KvCache(Origin):
    """Counts are over all ranks, and leave out a warm start. For `pattern=mlperf`, a block is a turn's file."""

    file_system: str | None = means("The type of the folder's file system, or an object store's scheme.")
    page_cache: PageCache | None = means("How reads dealt with it. An object store has none.")
    block_bytes: int | None = means("The size of a block, or `null` for `pattern=mlperf`.")
    capacity_bytes: int | None = means("The room that the cache had, or `null` for no limit.")
    users: int | None = means("Conversations, or requests in flight. It is `null` for a trace at its own times.")
    seconds: float = means("From the start until the slowest rank had ended its last request.")
    requests: int = means("The requests that arrived.")
    requests_unfinished: int = means("Those that were cut off at the end. Their times count until then.")
    requests_per_second: float | None = means("The finished requests over `seconds`.")
    output_tokens_per_second: float | None = means("The tokens of their answers over `seconds`.")
    blocks_requested: int = means("The blocks of all prompts.")
    blocks_hit: int = means("Those in a prompt's longest cached prefix.")
    blocks_hit_in_memory: int = means("The hits that the memory tier served.")
    blocks_late: int = means("Those that would have been hits, had their writes ended in time.", default=0)
    hit_percent: float | None = means("`blocks_hit` as a share of `blocks_requested`.")
    blocks_written: int = means("The blocks that were written whole.")
    blocks_unwritten: int = means("The new blocks whose writes the end of the run cut off.", default=0)
    blocks_evicted: int = means("The blocks that were removed to make room.")
    peak_stored_bytes: int = means("The most that each rank's cache held, summed.")
    bytes_read: int = means("From the storage, counted at each system call or request. All were verified.")
    bytes_written: int = means("To the storage.")
    read_bytes_per_second: float | None = means("`bytes_read` over `seconds`.")
    write_bytes_per_second: float | None = means("`bytes_written` over `seconds`.")
    opens: int = means("The files that were opened or created.")
    opens_per_second: float | None = means("`opens` over `seconds`.")
    metadata_calls: int = means("Closes, stats, renames, removals and the like.")
    metadata_calls_per_second: float | None = means("`metadata_calls` over `seconds`.")
    retries: int = means("Requests to an object store that were made again.")
    load_seconds: Spread = means("From when a request with hits was due until they were read and verified.")
    prefill_seconds: Spread = means("The emulated compute for a request's uncached tokens.")
    first_token_seconds: Spread = means("From when a request was due until the end of its prefill.")
    store_seconds: Spread = means("From a prefill's end until its new blocks were written, with any eviction.")
    storage_p95_seconds: float | None = means("Of all of a request's loading and storing, on the worst rank.")
    read_seconds: Spread = means("The time of one read request.")
    write_seconds: Spread = means("The time of one write request.")
    fsync_seconds: Spread = means("The time of one fsync, which only `pattern=mlperf` makes.")
    load_histogram: HistogramBins = means("`load_seconds` in the form of `train.step_histogram`.")
    first_token_histogram: HistogramBins = means("`first_token_seconds` in that form.")
    loading_seconds: float = means("The sum of `load_seconds` over the requests.")
    write_wait_seconds: float = means("For how long requests waited for earlier ones' writes.", default=0)
    recompute_seconds: float = means("What the prefill of the tokens that they hit would have taken.")
    speedup: float | None = means("`recompute_seconds` over `loading_seconds`. Above 1, loading beat recomputing.")
    target_met: bool | None = means("Whether the p99 of `first_token_seconds` kept `kv_cache.first_token_target`.")
    client_busy_percent: float = means("How busy dlio kept the busiest host's cores, or a rank's scheduling thread.")
    suspended_seconds: float = means("Stretches of over a second in which a rank did not run, on the worst rank.")
    overloaded_seconds: float = means("Those in which its scheduling thread was too busy to keep time.", default=0)
    peak_rss_bytes: int = means("The peak resident memory of the largest rank.")
    timeline: KvTimeline = means("The rates over time.")


class PlannedKvCache(Model):
    """What a run would do. Figures are estimates, but exact for a trace that is served a request at a time."""

    folder: str = means("Where the blocks would go.")
    bytes_per_token: int = means("A token's keys and values.")
    block_tokens: int | None = means("Tokens in a block, or `null` for `pattern=mlperf`.")
    block_bytes: int = means("The size of a block, or of the largest turn.")
    users: int | None = means("Conversations, or requests in flight.")
    seconds: float | None = means("For how long requests would arrive.")
    requests: int | None = means(
        "How many. This and the counts are `null` where they follow from the storage's speed.", default=None
    )
    blocks_requested: int | None = means("The blocks of all prompts.", default=None)
    blocks_hit: int | None = means("Those that would be cached. For conversations, if none is evicted.", default=None)
    bytes_read: int | None = means("The size of the hits.", default=None)
    bytes_written: int | None = means("The size of the new blocks.", default=None)
    read_bytes_per_second_needed: float | None = means("To keep up with the requests.", default=None)
    write_bytes_per_second_needed: float | None = means("The same, for writes.", default=None)
    space_bytes: int | None = means("The space that it needs, with files rounded up to 4 KiB.", default=None)
    memory_bytes_per_rank: int = means("The memory tier and the buffers.")
