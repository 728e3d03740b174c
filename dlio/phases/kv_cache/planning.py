"""The bytes and the space that a run would take, worked out without writing anything."""

from itertools import islice
from statistics import fmean

import numpy as np

from dlio.phases.kv_cache.cache import NO_LIMIT
from dlio.phases.kv_cache.conversations import requests_of
from dlio.phases.kv_cache.demand import MOST_PROMPT_BLOCKS, Demand
from dlio.phases.kv_cache.options import transfer_options
from dlio.results.models.kv_cache import PlannedKvCache
from dlio.storage.backend import Backend
from dlio.workload import Workload

_SAMPLED_REQUESTS = 2000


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
    count = max(20, min(_SAMPLED_REQUESTS, int(MOST_PROMPT_BLOCKS * keys.block_tokens / tokens)))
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
    held_bytes = keys.capacity_bytes or warm_bytes + (planned.bytes_written or 0)
    planned.space_bytes = held_bytes * demand.stored_block_bytes // demand.block_bytes or None
    return planned
