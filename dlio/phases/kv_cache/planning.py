"""What a workload asks of the cache, worked out without writing anything. A plan and a run share it."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from dlio.errors import DlioError, NoRoomError, UsageError
from dlio.phases.kv_cache.cache import NO_LIMIT
from dlio.phases.kv_cache.conversations import MLPERF_MOST_TOKENS, requests_of
from dlio.phases.kv_cache.trace import RequestTrace, read_trace
from dlio.phases.kv_cache.transfers import MOST_BLOCKS_A_JOB, PAGE_BYTES, TransferOptions
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.storage import open_backend
from dlio.storage.backend import Backend
from dlio.storage.options import ReadOptions, WriteOptions
from dlio.units import format_bytes, plural
from dlio.workload import Workload
from dlio.workload.keys.checkpoint import ModelKeys
from dlio.workload.keys.kv_cache import KvCacheKeys
from dlio.workload.keys.storage import scheme_of

_DATATYPE_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8, "int8": 1, "uint8": 1}
_USUAL_USERS = 16
_USUAL_SECONDS = 60.0
_SAMPLED_REQUESTS = 2000
_MOST_PROMPT_BLOCKS = 10**6
_PIECE_BYTES = 2 << 20  # A piece costs a turn of the event loop, which should be small beside reading it.
_LEAST_PIECE_BYTES = 1 << 20
_MOST_PIECE_BYTES = 1 << 30
_USUAL_BUFFER_BYTES = 256 << 20
_LARGEST_PUT_BYTES = 256 << 20
_LEAST_PART_BYTES = 5 << 20
_LONGEST_FOLDER = 3900


@dataclass
class Demand:
    """The requests of a run, and the sizes that follow from its keys."""

    keys: KvCacheKeys  # with the unset ones filled in
    block_bytes: int  # of the largest block
    serving_ranks: int  # The first so many ranks have requests.
    trace: RequestTrace | None = None
    trace_ranks: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # of each request
    warnings: list[str] = field(default_factory=list)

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
    head_width = shape.hidden_size // shape.num_attention_heads
    return model.num_layers * shape.num_kv_heads * head_width * 2 * _DATATYPE_BYTES[model.model_datatype]


def filled_in(workload: Workload, ranks: int) -> KvCacheKeys:
    """Return the `kv_cache` keys with the unset ones worked out."""
    keys = workload.kv_cache
    found: dict[str, object] = {"bytes_per_token": keys.bytes_per_token or _bytes_per_token(workload.model)}
    if keys.pattern == "blocks":
        found["block_tokens"] = keys.block_tokens or (512 if keys.trace else 256)
    if not keys.is_paced:
        found["users"] = keys.users or (ranks if keys.trace else max(_USUAL_USERS, ranks))
    found["duration"] = workload.train.duration or keys.duration or (None if keys.trace else _USUAL_SECONDS)
    return keys.model_copy(update=found)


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
    if not keys.trace and keys.block_tokens and tokens / keys.block_tokens > _MOST_PROMPT_BLOCKS:
        raise UsageError(f"a conversation would have over {_MOST_PROMPT_BLOCKS:,} blocks. Raise kv_cache.block_tokens.")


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
        demand.trace_ranks = demand.trace.dealt(demand.serving_ranks)
        if misfits := demand.trace.misfits(tokens):
            demand.warnings.append(
                f"In {plural(misfits, 'request')} of {keys.trace}, there is not one id for each {tokens:,} tokens. "
                "Each id counts as one block all the same, so set kv_cache.block_tokens to what the trace used."
            )
    return demand


def transfer_options(workload: Workload, demand: Demand, backend: Backend, *, direct: bool) -> TransferOptions:
    """Return how blocks move, with or without O_DIRECT."""
    keys = demand.keys
    storage = workload.storage
    transfer_size = workload.reader.transfer_size
    share = _USUAL_BUFFER_BYTES // (keys.read_threads + keys.write_threads) & -_LEAST_PIECE_BYTES
    piece_bytes = transfer_size or max(min(_PIECE_BYTES, share), backend.request_bytes)
    has_page_cache = not scheme_of(keys.folder)
    reading = ReadOptions(
        engine=storage.engine,
        threads=keys.read_threads,
        added_latency=storage.added_latency or 0,
        bandwidth_limit=storage.bandwidth_limit or 0,
        direct=direct,
        section="reader" if keys.odirect is None else "kv_cache",
    )
    writing = WriteOptions(
        bandwidth_limit=storage.write_bandwidth_limit or 0,
        # An object store gets a block in one request, as it does from the serving stacks.
        transfer_size=max(demand.block_bytes, _LEAST_PART_BYTES) if demand.block_bytes <= _LARGEST_PUT_BYTES else None,
        direct=direct,
        fsync=keys.pattern == "mlperf",
        drop_behind=has_page_cache and not direct and workload.reader.cache == "evict",
    )
    largest_job_bytes = MOST_BLOCKS_A_JOB * (demand.block_bytes + -demand.block_bytes % PAGE_BYTES)
    piece_bytes = min(piece_bytes, largest_job_bytes, _MOST_PIECE_BYTES)
    return TransferOptions(reading, writing, keys.write_threads, piece_bytes, as_blocks=keys.pattern == "blocks")


def _plan_trace(planned: PlannedKvCache, demand: Demand) -> None:
    keys = demand.keys
    trace = demand.trace
    assert trace
    if keys.duration and not keys.speed:
        return
    room_blocks = (keys.capacity_bytes or NO_LIMIT) // demand.serving_ranks // demand.block_bytes
    shares = [demand.trace_requests(rank, keys.duration) for rank in range(demand.serving_ranks)]
    hits, writes = np.sum([trace.hits_and_writes(share, room_blocks) for share in shares], axis=0).tolist()
    requests = np.concatenate(shares)
    planned.requests = len(requests)
    planned.blocks_requested = int(np.diff(trace.starts)[requests].sum())
    planned.blocks_hit = hits
    planned.bytes_read = hits * demand.block_bytes
    planned.bytes_written = writes * demand.block_bytes
    planned.seconds = float(trace.arrival_seconds(keys.speed)[requests].max()) or None


def _plan_conversations(planned: PlannedKvCache, demand: Demand, seed: int) -> int:
    """Scale up a sample of requests, as if loading took no time. Return the bytes that a warm start writes."""
    keys = demand.keys
    assert keys.block_tokens
    assert keys.users
    assert keys.duration
    tokens = keys.system_prompt_tokens + keys.turns * (keys.message_tokens + keys.output_tokens)
    count = max(20, min(_SAMPLED_REQUESTS, int(_MOST_PROMPT_BLOCKS * keys.block_tokens / tokens)))
    requests = islice(requests_of(0, keys, seed, keys.block_tokens), count)
    sample = [(len(each.hashes), each.seen_blocks, each.input_tokens, each.output_tokens) for each in requests]
    blocks, seen_blocks, input_tokens, output_tokens = map(fmean, zip(*sample, strict=True))
    prompt_blocks = keys.system_prompt_tokens // keys.block_tokens
    shared_blocks = keys.system_prompts * demand.serving_ranks * prompt_blocks
    warm_blocks = keys.users * (seen_blocks - prompt_blocks) + shared_blocks if keys.warm_start else 0
    if keys.computes:
        cycle_seconds = keys.think_time / keys.speed + output_tokens / keys.decode_tokens_per_second
        cycle_seconds += (input_tokens - seen_blocks * keys.block_tokens) / keys.prefill_tokens_per_second
        turns = keys.duration / cycle_seconds
        # From a cold start, a user's first requests have less history behind them than the later ones.
        goes_on = 1 - 1 / keys.turns
        missing = 0 if keys.warm_start else min(1, keys.turns * (1 - goes_on**turns) / turns)
        hit_blocks = seen_blocks - missing * (seen_blocks - prompt_blocks)
        planned.requests = round(keys.users * turns)
        planned.blocks_requested = round(planned.requests * (hit_blocks + blocks - seen_blocks))
        first_uses = 0 if keys.warm_start else min(shared_blocks, planned.requests * prompt_blocks)
        planned.blocks_hit = max(0, round(planned.requests * hit_blocks) - first_uses)
        planned.bytes_read = planned.blocks_hit * demand.block_bytes
        planned.bytes_written = (planned.blocks_requested - planned.blocks_hit) * demand.block_bytes
    return round(warm_blocks) * demand.block_bytes


def planned_cache(workload: Workload, demand: Demand, backend: Backend) -> PlannedKvCache:
    keys = demand.keys
    assert keys.bytes_per_token
    planned = PlannedKvCache(
        folder=keys.folder,
        bytes_per_token=keys.bytes_per_token,
        block_tokens=keys.block_tokens if keys.pattern == "blocks" else None,
        block_bytes=demand.block_bytes,
        users=None if keys.is_paced else keys.users,
        seconds=keys.duration,
        memory_bytes_per_rank=keys.memory_bytes
        + transfer_options(workload, demand, backend, direct=False).buffer_bytes,
    )
    warm_bytes = 0
    if demand.trace:
        _plan_trace(planned, demand)
    elif keys.pattern == "blocks":
        warm_bytes = _plan_conversations(planned, demand, workload.train.seed)
    if planned.seconds and planned.bytes_read is not None and planned.bytes_written is not None:
        planned.read_bytes_per_second_needed = planned.bytes_read / planned.seconds
        planned.write_bytes_per_second_needed = planned.bytes_written / planned.seconds
    planned.space_bytes = keys.capacity_bytes or warm_bytes + (planned.bytes_written or 0) or None
    return planned


def check_space(backend: Backend, planned: PlannedKvCache, share: float = 1) -> None:
    """Refuse a cache of which this `share` does not fit the folder."""
    size = max(round((planned.space_bytes or 0) * share), planned.block_bytes)
    try:
        backend.check_space(backend.place, "the KV cache", size, size // planned.block_bytes)
    except DlioError as error:
        raise NoRoomError(f"{error} kv_cache.capacity_bytes sets the cache's size.") from None


def plan_kv_cache(workload: Workload, ranks: int) -> tuple[PlannedKvCache, KvCacheKeys, list[str]]:
    """Return the plan, the keys with the unset ones filled in, and warnings."""
    demand = demand_of(workload, ranks)
    backend = open_backend(demand.keys.folder, workload.storage)
    planned = planned_cache(workload, demand, backend)
    try:
        check_space(backend, planned)
    except DlioError as refusal:  # This is only a warning, since the run may be meant for another host.
        demand.warnings.append(f"A run here would be refused: {refusal}")
    return planned, demand.keys, demand.warnings
