"""The requests that a workload asks for and the size of their blocks, with the refusal of keys that cannot work."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError
from dlio.phases.kv_cache.conversations import MLPERF_MOST_TOKENS
from dlio.phases.kv_cache.trace import RequestTrace, read_trace
from dlio.units import format_bytes, plural
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import ModelKeys
from dlio.workload.keys.kv_cache import KvCacheKeys, bytes_per_token_of
from dlio.workload.keys.storage import scheme_of

_ALLOCATED_BYTES = 4096  # the unit in which most file systems give out space
_USUAL_USERS = 16
_USUAL_SECONDS = 60.0
MOST_PROMPT_BLOCKS = 10**6
_LONGEST_FOLDER = 3900  # bytes, which leaves room for a block's name in a path of 4,096


@dataclass
class Demand:
    """The requests of a run, and the sizes that follow from its keys."""

    keys: KvCacheKeys  # with the unset ones filled in
    block_bytes: int  # of the largest block
    serving_ranks: int  # The first so many ranks have requests.
    trace: RequestTrace | None = None
    trace_ranks: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # of each request
    warnings: list[str] = field(default_factory=list)

    @property
    def stored_block_bytes(self) -> int:
        """The space that a block takes. A file system gives a file whole pages, which counts with small blocks."""
        if scheme_of(self.keys.folder) or self.keys.pattern == "mlperf":
            return self.block_bytes
        return self.block_bytes + -self.block_bytes % _ALLOCATED_BYTES

    def trace_requests(self, rank: int, seconds: float | None = None) -> NDArray[np.int64]:
        """Return a rank's requests in the order of their arrival: all, or those of the first `seconds`."""
        assert self.trace
        arrivals = self.trace.arrival_seconds(self.keys.speed)
        own = np.flatnonzero((self.trace_ranks == rank) & (arrivals < (seconds or math.inf)))
        return own[np.argsort(arrivals[own], kind="stable")]


def _bytes_per_token(model: ModelKeys) -> int:
    if not model.num_layers:
        raise UsageError(
            "nothing gives the size of the KV cache. Set kv_cache.bytes_per_token, or model.num_layers and the keys "
            "of model.transformer, or start from a preset such as kv_llama3_8b."
        )
    shape = model.transformer
    if shape.hidden_size % shape.num_attention_heads:
        raise UsageError(
            "model.transformer.hidden_size is no multiple of num_attention_heads, so a head's width is unknown. "
            "Set kv_cache.bytes_per_token."
        )
    return bytes_per_token_of(model)


def filled_in(workload: Workload, ranks: int) -> KvCacheKeys:
    """Return the `kv_cache` keys with the unset ones worked out."""
    keys = workload.kv_cache
    found: dict[str, object] = {"bytes_per_token": keys.bytes_per_token or _bytes_per_token(workload.model)}
    if keys.pattern == "blocks":
        found["block_tokens"] = keys.block_tokens or (512 if keys.trace else 256)
    if not keys.is_paced:
        found["users"] = keys.users or (ranks if keys.trace else max(_USUAL_USERS, ranks))
    found["duration"] = workload.train.duration or keys.duration or (None if keys.trace else _USUAL_SECONDS)
    return keys.replaced(**found)


def _check_sizes(demand: Demand) -> None:
    keys = demand.keys
    block = f"{'the largest turn' if keys.pattern == 'mlperf' else 'a block'} takes {format_bytes(demand.block_bytes)}"
    if demand.block_bytes > 2**40:
        raise UsageError(f"{block}, and the limit is 1 TiB. Lower kv_cache.bytes_per_token.")
    if keys.capacity_bytes and keys.capacity_bytes // demand.serving_ranks < demand.block_bytes:
        among = f" among {demand.serving_ranks:,} ranks" if demand.serving_ranks > 1 else ""
        raise UsageError(
            f"kv_cache.capacity_bytes is {format_bytes(keys.capacity_bytes)}{among}, but {block}. Raise it."
        )
    if keys.pattern == "blocks" and 0 < keys.memory_bytes < demand.block_bytes:
        demand.warnings.append(f"kv_cache.memory_bytes has no effect: {block}.")
    if keys.capacity_bytes and keys.memory_bytes > keys.capacity_bytes // demand.serving_ranks:
        demand.warnings.append(
            "kv_cache.memory_bytes is more than a rank's share of kv_cache.capacity_bytes. The tier serves only "
            "blocks that the storage holds too, so next to nothing is read from the storage."
        )
    tokens = keys.system_prompt_tokens + keys.turns * (keys.message_tokens + keys.output_tokens)
    if not keys.trace and keys.block_tokens and tokens / keys.block_tokens > MOST_PROMPT_BLOCKS:
        raise UsageError(f"a conversation would have over {MOST_PROMPT_BLOCKS:,} blocks. Raise kv_cache.block_tokens.")


def demand_of(workload: Workload, ranks: int, check: Callable[[], None] = lambda: None) -> Demand:
    """Read any trace, and refuse keys that cannot work on any machine. `check` is called now and then."""
    keys = filled_in(workload, ranks)
    if keys.trace and keys.pattern == "mlperf":
        raise UsageError(
            "kv_cache.pattern=mlperf has users of its own, and takes no kv_cache.trace. Unset one of them."
        )
    if workload.storage.engine not in ("pread", "io_uring"):
        raise UsageError(f"storage.engine={workload.storage.engine} cannot read a KV cache. Use pread or io_uring.")
    if len(os.fsencode(keys.folder)) > _LONGEST_FOLDER:
        raise UsageError(f"kv_cache.folder is longer than {_LONGEST_FOLDER:,} bytes. Choose another.")
    assert keys.bytes_per_token
    tokens = MLPERF_MOST_TOKENS if keys.pattern == "mlperf" else keys.block_tokens or 0
    demand = Demand(keys, tokens * keys.bytes_per_token, ranks if keys.is_paced else min(ranks, keys.users or ranks))
    if demand.serving_ranks < ranks:
        idle = ranks - demand.serving_ranks
        demand.warnings.append(
            f"kv_cache.users is {keys.users} over all ranks, which leaves {plural(idle, 'rank')} idle."
        )
    _check_sizes(demand)
    if keys.trace:
        demand.trace = read_trace(keys.trace, check)
        demand.trace_ranks = demand.trace.routed(demand.serving_ranks)
        if mismatched := demand.trace.mismatched_requests(tokens):
            demand.warnings.append(
                f"In {plural(mismatched, 'request')} of {keys.trace}, there is not one id for each {tokens:,} tokens. "
                "Each id counts as one block all the same, so set kv_cache.block_tokens to what the trace used."
            )
    return demand
