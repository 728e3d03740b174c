"""One rank's event loop: it makes the cache and the server, does any warm start, starts the users and ends them."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import replace
from itertools import chain
from random import Random
from typing import TYPE_CHECKING, Any

from dlio._native.blocks import hashes_of
from dlio._native.lru import LruIndex
from dlio._native.prng import derive
from dlio.cluster import Cluster
from dlio.meters.kv_cache import KvStats
from dlio.meters.tally import Tally, Totals
from dlio.phases.kv_cache.cache import BlockCache
from dlio.phases.kv_cache.clock import ServingClock
from dlio.phases.kv_cache.conversations import (
    Request,
    in_mid_conversation,
    mlperf_turns_of,
    requests_of,
    system_prompts,
)
from dlio.phases.kv_cache.demand import Demand
from dlio.phases.kv_cache.folder import BlockFolder
from dlio.phases.kv_cache.limits import CacheLimits
from dlio.phases.kv_cache.memory_tier import MemoryTier
from dlio.phases.kv_cache.server import Server
from dlio.phases.kv_cache.transfers import BlockTransfers, TransferOptions
from dlio.phases.timer import Timer
from dlio.threads import TICK_SECONDS, ThreadPool

if TYPE_CHECKING:
    from dlio.meters.trace import Trace

_LEAST_GRACE_SECONDS = 2.0
_WARMED_AT_ONCE = 64  # users


class Serving:
    """The main thread calls it, and stays free to show progress and to notice a failure."""

    def __init__(
        self,
        demand: Demand,
        folder: BlockFolder,
        options: TransferOptions,
        limits: CacheLimits,
        seed: int,
        cluster: Cluster,
    ) -> None:
        self._demand = demand
        self._keys = demand.keys
        self._folder = folder
        self._options = options
        self._buffers = options.new_buffers()
        self._limits = limits
        self._seed = seed
        self._cluster = cluster
        self._index = LruIndex(limits.capacity_bytes)
        self._memory = MemoryTier(self._keys.memory_bytes)
        self._is_aborted = False
        self._users = range(cluster.rank, self._keys.users or 0, demand.serving_ranks)
        if cluster.rank >= demand.serving_ranks:
            self._users = range(0)
        self._conversations: list[Iterator[Request]] = []
        if not demand.trace and self._keys.pattern == "blocks":
            block_tokens = self._keys.block_tokens or 0
            for user in self._users:
                requests = requests_of(user, self._keys, seed, block_tokens, cluster.rank)
                # The first request is drawn off the clock, where all users would otherwise draw theirs at once.
                self._conversations.append(chain([next(requests)], requests))
        self.warmed_users = 0

    def _abort(self) -> None:
        self._is_aborted = True

    def _on_loop(self, work: Callable[[], Coroutine[Any, Any, None]], tick: Callable[[], None]) -> None:
        """Run `work` on a thread of its own, since the caller's may have an event loop already."""
        with ThreadPool(1, "serving") as thread:
            thread.for_each(lambda _: asyncio.run(work()), [None], tick, self._abort)

    async def _supervise(self, work: Coroutine[Any, Any, None], is_over: Callable[[], bool]) -> None:
        """Wait for `work`, or cancel it once `is_over`, which is asked at each tick."""
        task = asyncio.create_task(work)
        while not task.done():
            if is_over() or self._is_aborted:
                task.cancel()
            await asyncio.wait([task], timeout=TICK_SECONDS)
        failure = None if task.cancelled() else task.exception()
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        if failure:
            raise failure

    async def _write_histories(self, cache: BlockCache) -> None:
        users = iter(enumerate(self._users))

        async def write_some() -> None:
            for place, user in users:
                requests = self._conversations[place]
                request = in_mid_conversation(requests, self._keys, Random(derive(self._seed, "kv start", user)))
                self._conversations[place] = chain([request], requests)
                await cache.store(request.hashes[: request.seen_blocks], self._demand.block_bytes)
                await asyncio.sleep(0)
                self.warmed_users += 1

        async with asyncio.TaskGroup() as writers:
            for _ in range(_WARMED_AT_ONCE):
                writers.create_task(write_some())
            # A system prompt that no user has just now would be cached from earlier conversations.
            for hashes in system_prompts(self._keys, self._seed, self._cluster.rank) if self._users else ():
                await cache.store(hashes, self._demand.block_bytes)

    def warm_up(self, tick: Callable[[], None]) -> None:
        """Put the users in mid-conversation, and write what they would have cached, unthrottled and uncounted."""

        async def work() -> None:
            options = replace(self._options, writing=replace(self._options.writing, bandwidth_limit=0))
            transfers = BlockTransfers(self._folder, options, self._buffers, self._cluster, None)
            uncounted = KvStats()
            try:
                cache = BlockCache(self._index, self._memory, transfers, uncounted, self._limits.space_bytes)
                await self._supervise(self._write_histories(cache), lambda: False)
            finally:
                await transfers.close(uncounted)

        self._on_loop(work, tick)

    def _trace_requests(self) -> Iterator[tuple[float, Request]]:
        trace = self._demand.trace
        assert trace
        key = derive(self._seed, "kv trace", self._cluster.rank)
        arrivals = trace.arrival_seconds(self._keys.speed)
        for number in self._demand.trace_requests(self._cluster.rank):
            hashes = hashes_of(key, trace.ids_of(number))
            yield float(arrivals[number]), Request(hashes, trace.input_tokens[number], trace.output_tokens[number])

    async def _send_requests(self, server: Server) -> None:
        keys = self._keys
        async with server.tasks:
            if keys.is_paced:
                server.tasks.create_task(server.replay(self._trace_requests()))
            elif keys.trace:
                shared = (request for _, request in self._trace_requests())
                for _ in self._users:
                    server.tasks.create_task(server.converse(shared))
            elif keys.pattern == "mlperf":
                for user in self._users:
                    server.tasks.create_task(server.converse_as_mlperf(mlperf_turns_of(user, keys.speed, self._seed)))
            else:
                for requests in self._conversations:
                    server.tasks.create_task(server.converse(requests))

    async def _serve(self, stats: KvStats, trace: "Trace | None", timer: Timer, tally: Tally) -> None:
        transfers = BlockTransfers(self._folder, self._options, self._buffers, self._cluster, trace)
        cache = BlockCache(self._index, self._memory, transfers, stats, self._limits.space_bytes)
        # A request that is cut off after this has missed the target, whatever would have become of it.
        grace_seconds = max(_LEAST_GRACE_SECONDS, 1.1 * (self._keys.first_token_target or 0))
        clock = ServingClock(None if timer.is_set else self._keys.duration)
        cpu_before = time.process_time()
        loop_before = time.thread_time()

        def totals() -> Totals:
            return Totals.of(
                transfers.reader.meters,
                transfers.writer.stats,
                requests=stats.requests,
                first_token=stats.first_tokens,
                metadata_calls=transfers.metadata_calls(),
                clock_seconds=time.monotonic() - clock.began,
            )

        def is_over() -> bool:
            stats.note_time(time.monotonic() - clock.began, time.thread_time() - loop_before)
            if stats.is_reading_due():
                transfers.count_into(stats)
                stats.take_reading()
            if timer.is_up and not clock.has_ended:
                clock.end()
            return time.monotonic() >= clock.ends + grace_seconds

        with tally.counting(totals), self._cluster.watchdog.watching(transfers.reads_under_way):
            try:
                await self._supervise(self._send_requests(Server(self._keys, cache, clock, stats, trace)), is_over)
            finally:
                stats.note_time(time.monotonic() - clock.began, time.thread_time() - loop_before)
                await transfers.close(stats)
                stats.seconds = time.monotonic() - clock.began  # The calls that were under way have counted too.
                stats.cpu_seconds = time.process_time() - cpu_before
                stats.take_reading()

    def serve(
        self, stats: KvStats, trace: "Trace | None", timer: Timer, tally: Tally, tick: Callable[[], None]
    ) -> None:
        """Serve until the time is up or the requests run out."""
        self._on_loop(lambda: self._serve(stats, trace, timer, tally), tick)

    def close(self) -> None:
        self._memory.close()
