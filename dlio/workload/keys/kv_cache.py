"""The `kv_cache` keys."""

from typing import TYPE_CHECKING, Annotated, Literal

from dlio.workload.keys import UnusedKeyRule
from dlio.workload.keys.checkpoint import ELEMENT_BYTES, ModelKeys
from dlio.workload.keys.inference import InferenceKeys
from dlio.workload.keys.storage import Place, scheme_of
from dlio.workload.section import declare
from dlio.workload.validation import Limits
from dlio.workload.values import (
    Count,
    Duration,
    DurationOrZero,
    Folder,
    Ratio,
    Seconds,
    Size,
    SizeOrZero,
    Threads,
    Whole,
    Word,
)

if TYPE_CHECKING:
    from dlio.workload.schema import Workload

MOST_USERS = 100_000
Tokens = Annotated[Count, Limits(le=10**6)]
_MODEL_KEYS = (
    "model.num_layers",
    "model.model_datatype",
    "model.transformer.hidden_size",
    "model.transformer.num_attention_heads",
    "model.transformer.num_kv_heads",
)
_PARALLELISM = tuple(f"model.parallelism.{name}" for name in ("tensor", "pipeline", "data"))
_CONVERSATION = ("system_prompts", "system_prompt_tokens", "message_tokens", "output_tokens", "turns", "think_time")


def _named(*names: str) -> tuple[str, ...]:
    return tuple(f"kv_cache.{name}" for name in names)


def bytes_per_token_of(model: ModelKeys) -> int:
    """Return the size of a token's keys and values in all layers."""
    shape = model.transformer
    head_width = shape.hidden_size // shape.num_attention_heads
    return (model.num_layers or 0) * shape.num_kv_heads * head_width * 2 * ELEMENT_BYTES[model.model_datatype]


class KvCacheKeys(InferenceKeys):
    """The cache, and the requests that it serves."""

    folder: Place = declare("kv_cache", "Where blocks go. Each rank makes a folder of its own in it.")
    capacity_bytes: Size | None = declare(
        None, "The room there, which the ranks divide. Unset: no limit; for `mlperf`, 95% of the free space."
    )
    memory_bytes: SizeOrZero = declare(0, "Each rank's tier in host memory, in front of the storage.")
    block_tokens: Tokens | None = declare(None, "Tokens in a block. Unset: 256, or 512 with a trace.")
    bytes_per_token: Size | None = declare(None, "A token's keys and values. Unset: from the `model` keys.")
    pattern: Annotated[Literal["blocks", "mlperf"], Word] = declare(
        "blocks",
        "`blocks`: a temporary file and a rename for each block, as in vLLM and LMCache. "
        "`mlperf`: MLPerf Storage's users, with a file for each turn.",
    )
    trace: Folder | None = declare(None, "A Mooncake trace of requests, plain or gzipped. Unset: seeded conversations.")
    speed: Seconds = declare(
        1.0,
        "Requests come at this multiple of the trace's pace, or think times are divided by it. "
        "0: as fast as they are served, with no emulated compute.",
    )
    users: Annotated[Count, Limits(le=MOST_USERS)] | None = declare(
        None, "Conversations over all ranks; unset: 16. With a trace at speed 0, requests in flight; unset: one a rank."
    )
    duration: Duration | None = declare(
        None, "Seconds for which requests arrive. Unset: 60, or the whole trace. `train.duration` overrides it."
    )
    first_token_target: Duration | None = declare(
        None, "The p99 of the seconds to the first token, for the verdict and for `dlio capacity`."
    )
    prefill_tokens_per_second: Annotated[float, Limits(ge=1, le=1e12)] = declare(
        10_000.0, "How fast a request's uncached tokens are computed."
    )
    decode_tokens_per_second: Annotated[float, Limits(ge=0.01, le=1e12)] = declare(
        50.0, "How fast an answer is produced."
    )
    system_prompts: Tokens = declare(8, "Conversations begin with one of so many shared prompts.")
    system_prompt_tokens: Annotated[Whole, Limits(le=10**6)] = declare(2048, "The length of each.")
    message_tokens: Tokens = declare(1024, "The mean length of what a user adds in a turn.")
    output_tokens: Tokens = declare(256, "The mean length of an answer.")
    turns: Annotated[Ratio, Limits(le=1000)] = declare(5.0, "The mean turns of a conversation.")
    think_time: DurationOrZero = declare(10.0, "The mean seconds from an answer's end to the user's next request.")
    warm_start: bool = declare(
        False, "Begin in mid-conversation, with the history written off the clock. `dlio capacity` always does."
    )
    read_threads: Threads = declare(16, "Reads in flight at once, for each rank.")
    write_threads: Threads = declare(16, "Blocks being written at once, for each rank.")
    odirect: bool | None = declare(
        None,
        "Whether to use O_DIRECT. Unset: as `reader.odirect` says, if that is written; else for `blocks` where the "
        "file system has it, unless `reader.cache` is `keep`.",
    )
    keep_files: bool = declare(False, "Leave the blocks in the folder at the end. No later run uses or removes them.")

    @property
    def is_paced(self) -> bool:
        """Whether requests arrive at a trace's times, however the earlier ones fare."""
        return bool(self.trace and self.speed)

    @property
    def computes(self) -> bool:
        """Whether prefill and decoding take time."""
        return bool(self.speed) and self.pattern == "blocks"

    def input_files(self) -> list[str]:
        return [self.trace] if self.trace else []

    def shared_keys(self) -> tuple[str, ...]:
        reading = ("reader.odirect", "reader.cache", "reader.transfer_size", "storage.engine")
        slowing = ("storage.added_latency", "storage.bandwidth_limit", "storage.write_bandwidth_limit")
        return (*reading, *slowing, *_MODEL_KEYS)

    def unused_key_rules(self, workload: "Workload") -> list[UnusedKeyRule]:
        mlperf = self.pattern == "mlperf"
        conversation = _named(*_CONVERSATION, "warm_start")
        alone = not workload.workflow.train
        has_model_alone = not workload.workflow.checkpoint and not workload.workflow.model_load
        is_overridden = self.bytes_per_token not in (None, bytes_per_token_of(workload.model))
        return [
            (has_model_alone and is_overridden, _MODEL_KEYS, "kv_cache.bytes_per_token is set"),
            (has_model_alone, _PARALLELISM, "each rank stands for a whole server, with a KV cache of its own"),
            (bool(self.trace), conversation, "kv_cache.trace gives the requests"),
            (mlperf, conversation, "kv_cache.pattern=mlperf has users of its own"),
            (mlperf, _named("block_tokens"), "kv_cache.pattern=mlperf has a file for each turn"),
            (self.is_paced, _named("users"), "requests arrive at the trace's times, unless kv_cache.speed is 0"),
            (workload.train.duration not in (None, self.duration), _named("duration"), "train.duration is set"),
            (not self.speed, _named("think_time"), "kv_cache.speed is 0"),
            (not self.computes or self.is_paced, _named("decode_tokens_per_second"), "no request waits for an answer"),
            (
                bool(scheme_of(self.folder) and self.odirect),
                _named("odirect"),
                "objects do not pass through the page cache",
            ),
            (alone and bool(self.odirect or workload.reader.odirect), ("reader.cache",), "blocks move with O_DIRECT"),
            (alone and self.odirect is False, ("reader.odirect",), "kv_cache.odirect is false"),
        ]
