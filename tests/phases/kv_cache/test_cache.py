"""The cache against a plain model of it, and under requests that overlap."""

import asyncio
from collections import Counter
from contextlib import closing
from random import Random

import numpy as np
import pytest

from dlio._native.blocks import fill_block, hashes_of
from dlio._native.lru import LruIndex
from dlio._native.prng import derive
from dlio.meters.kv_cache import KvStats
from dlio.phases.kv_cache.cache import NO_LIMIT, BlockCache
from dlio.phases.kv_cache.memory_tier import MemoryTier
from tests.phases.kv_cache.support import counts_of, files, modelled, random_prompts, serve, words_of, write_trace
from tests.support import answer, this_process

MOONCAKE = [(None, 105_710, 182_790), (10_000, 60_921, 227_579)]


@pytest.mark.parametrize("seed", range(12))
def test_a_run_counts_and_keeps_what_the_model_does(seed):
    random = Random(seed)
    prompts = random_prompts(random, 30)
    room = [1, 2, 3, 7, 20, 1000][seed % 6]
    memory_blocks = random.choice([0, 2, 10])
    write_trace(prompts)
    keys = {"read_threads": 2, "write_threads": 2, "odirect": False, "memory_bytes": memory_blocks * 512}
    result = serve(
        {"reader.cache": "keep"}, bytes_per_token=1, capacity_bytes=room * 512 + 100, keep_files=True, **keys
    )
    counts, held = modelled(prompts, room)
    section = result["kv_cache"]
    assert counts_of(result) == counts
    assert section["bytes_read"] == 512 * (counts[1] - section["blocks_hit_in_memory"])
    assert section["bytes_written"] == 512 * counts[2]
    hashes = hashes_of(derive(123, "kv trace", 0), np.array(list(held), np.uint64))
    assert sorted(int(path.name[:16], 16) for path in files()) == sorted(hashes)


class CheckedFiles:
    """Files in a dictionary, whose calls take random turns of the loop and assert that nothing conflicts with them."""

    def __init__(self, random, capacity):
        self.random = random
        self.capacity = capacity
        self.sizes = {}
        self.changing = set()
        self.readers = Counter()

    async def dawdle(self):
        for _ in range(self.random.choice([0, 1, 5, 40])):
            await asyncio.sleep(0)

    async def read(self, hashes, size, copies):
        assert all(self.sizes[block] == size and block not in self.changing for block in hashes)
        self.readers.update(hashes)
        await self.dawdle()
        self.readers.subtract(hashes)
        for block, copy in copies.items():
            fill_block(copy, block, 0)

    async def change(self, hashes):
        assert not any(self.readers[block] or block in self.changing for block in hashes)
        self.changing.update(hashes)
        await self.dawdle()
        self.changing.difference_update(hashes)

    async def write(self, hashes, size):
        assert self.sizes.keys().isdisjoint(hashes)
        self.sizes |= dict.fromkeys(hashes, size)
        assert sum(self.sizes.values()) <= self.capacity
        await self.change(hashes)

    async def remove(self, hashes, _size):
        await self.change(hashes)
        for block in hashes:
            del self.sizes[block]


@pytest.mark.parametrize("seed", range(40))
def test_overlapping_requests_never_lose_a_file_or_exceed_the_room(seed):
    random = Random(seed)
    capacity = random.choice([3, 8, 30])
    store = CheckedFiles(random, capacity)
    index = LruIndex(capacity)
    prompts = iter(random_prompts(random, 100))

    async def user(cache):
        for ids in prompts:
            size = random.randint(1, 3)
            hashes = [3 * block + size for block in ids]
            hits = cache.look_up(hashes)
            await cache.load(hits, size, promotes=True)
            await store.dawdle()
            await cache.store(hashes[len(hits) :], size)

    async def everyone():
        with closing(MemoryTier(random.choice([0, 0, 5]))) as memory:
            cache = BlockCache(index, memory, store, KvStats(), NO_LIMIT)
            await asyncio.wait_for(asyncio.gather(*(user(cache) for _ in range(8))), 200)

    asyncio.run(everyone())
    assert index.prefix(list(store.sizes)) == len(store.sizes) == index.count


def test_the_memory_tier_holds_no_more_than_its_size_and_evicts_the_least_recently_used():
    with closing(MemoryTier(30)) as memory:
        assert list(memory.admit([1, 2, 3, 4], 10)) == [1, 2, 3]
        assert 1 not in memory  # It has not been filled yet.
        memory.release([1, 2, 3])
        memory.release(memory.borrow([1]))
        in_use = memory.borrow([2])
        memory.release(memory.admit([5], 10))
        assert [block in memory for block in (1, 2, 3, 5)] == [True, True, False, True]
        assert not memory.admit([6], 25)
        memory.release(in_use)
        assert list(memory.admit([6], 25)) == [6]
        assert not any(block in memory for block in (1, 2, 5))


def mooncake(samples_folder, room):
    trace = samples_folder / "traces" / "mooncake-conversation.jsonl.gz"
    return {"trace": trace, "bytes_per_token": 1, "capacity_bytes": room and room * 512}


@pytest.mark.parametrize(("room", "hits", "writes"), MOONCAKE)
def test_the_plan_has_the_mooncake_traces_counts(samples_folder, room, hits, writes):
    planned = answer("plan", *words_of(**mooncake(samples_folder, room)), via=this_process)["kv_cache"]
    assert (planned["requests"], planned["blocks_requested"], planned["blocks_hit"]) == (12_031, 288_500, hits)
    assert planned["bytes_written"] == 512 * writes


@pytest.mark.slow
@pytest.mark.parametrize(("room", "hits", "writes"), MOONCAKE)
def test_a_run_has_the_mooncake_traces_counts(samples_folder, room, hits, writes):
    result = serve({"reader.cache": "keep"}, read_threads=1, write_threads=1, **mooncake(samples_folder, room))
    assert counts_of(result) == (288_500, hits, writes, writes - (room or writes))
    assert result["kv_cache"]["requests"] == 12_031
    assert not files()
