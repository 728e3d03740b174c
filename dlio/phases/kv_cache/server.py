"""What happens to one request in each pattern, and how users and traces send requests."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from dlio._native.spans import Track
from dlio.meters.kv_cache import KvStats
from dlio.phases.kv_cache.cache import BlockCache
from dlio.phases.kv_cache.clock import ServingClock
from dlio.phases.kv_cache.conversations import MlperfTurn, Request, TurnFile
from dlio.workload.keys.kv_cache import KvCacheKeys

if TYPE_CHECKING:
    from dlio.meters.trace import Trace


class _RequestTracks:
    """Puts the stages of requests in a trace, on rows where they do not overlap."""

    def __init__(self, trace: "Trace | None") -> None:
        self._trace = trace
        self._free: list[Track] = []
        self._numbers = count()

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        if not self._trace:
            yield
            return
        track = self._free.pop() if self._free else self._trace.track(f"prompt-{next(self._numbers)}")
        began = monotonic()
        try:
            yield
        finally:
            track.span(name, began, monotonic())
            self._free.append(track)


class Server:
    """Serves requests from a cache. Every latency counts from when its request was due, however late it was begun."""

    def __init__(
        self, keys: KvCacheKeys, cache: BlockCache, clock: ServingClock, stats: KvStats, trace: "Trace | None"
    ) -> None:
        """`keys` have their `block_tokens` and `bytes_per_token` filled in."""
        self.tasks = asyncio.TaskGroup()  # The caller enters it, and starts the users in it.
        self._keys = keys
        self._block_tokens = keys.block_tokens or 0
        self._bytes_per_token = keys.bytes_per_token or 0
        self._cache = cache
        self._clock = clock
        self._stats = stats
        self._tracks = _RequestTracks(trace)

    @contextmanager
    def _loading(self, due: float) -> Iterator[list[int]]:
        """Count a request, and the time of its load if the caller puts any hits in the list.

        One that is cut off counts with its wait so far, so that a stall cannot hide at the end.
        """
        stats = self._stats
        stats.requests += 1
        hits: list[int] = []
        try:
            with self._tracks.span("load"):
                yield hits
        except asyncio.CancelledError:
            stats.first_tokens.add(monotonic() - due)
            raise
        finally:
            if hits:
                stats.loads.add(monotonic() - due)

    async def _wait_for_writes(self, writing: Awaitable[None]) -> None:
        began = monotonic()
        try:
            await writing
        finally:
            self._stats.write_wait_seconds += monotonic() - began

    async def _load(self, hashes: list[int], tokens: int, *, promotes: bool) -> None:
        """Load hits of so many tokens each."""
        self._stats.blocks_hit += len(hashes)
        from_memory = await self._cache.load(hashes, tokens * self._bytes_per_token, promotes=promotes)
        self._stats.blocks_hit_in_memory += from_memory

    async def _store(self, hashes: list[int], tokens: int) -> float:
        """Store blocks of so many tokens each, and return the seconds that it took."""
        began = monotonic()
        with self._tracks.span("store"):
            if not await self._cache.store(hashes, tokens * self._bytes_per_token):
                return 0
        seconds = monotonic() - began
        self._stats.stores.add(seconds)
        return seconds

    async def _prefill_and_store(self, hashes: list[int], first_token: float, load_seconds: float) -> None:
        if self._keys.computes:
            with self._tracks.span("prefill"):
                await self._clock.sleep_until(first_token)
        self._stats.storage_times.add(load_seconds + await self._store(hashes, self._block_tokens))

    async def _serve(
        self, request: Request, due: float, after: asyncio.Task[None] | None = None
    ) -> tuple[float, asyncio.Task[None] | None]:
        """Load a request's hits, `after` some task. Return its first token's time, and any task that still stores."""
        keys = self._keys
        stats = self._stats
        with self._loading(due) as hits:
            if after:
                await self._wait_for_writes(after)
            if not keys.computes:  # A miss then costs nothing, so missing pending blocks would skip their reads.
                await self._wait_for_writes(self._cache.wait_for_prefix(request.hashes))
            stats.blocks_requested += len(request.hashes)
            hits += self._cache.look_up(request.hashes)
            loaded_tokens = min(len(hits) * self._block_tokens, request.input_tokens)
            stats.loaded_tokens += loaded_tokens
            if hits:
                await self._load(hits, self._block_tokens, promotes=True)
        loaded = monotonic()
        prefill = (request.input_tokens - loaded_tokens) / keys.prefill_tokens_per_second if keys.computes else 0
        stats.requests_finished += 1
        stats.output_tokens += request.output_tokens
        stats.prefills.add(prefill)
        stats.first_tokens.add(loaded + prefill - due)
        storing = self._prefill_and_store(request.hashes[len(hits) :], loaded + prefill, loaded - due)
        if keys.computes:
            return loaded + prefill, self.tasks.create_task(storing)
        await storing  # Its blocks enter the index before any other request looks for them.
        return loaded, None

    async def converse(self, requests: Iterable[Request]) -> None:
        """Send each request once the last has been answered and thought about.

        Blocks are written while the answer is decoded. A request that is due before they are waits, on its own clock.
        """
        clock = self._clock
        answered = clock.began
        storing = None
        for request in requests:
            due = answered + request.think_seconds
            if not await clock.admits(due):
                return
            first_token, storing = await self._serve(request, due, storing)
            if self._keys.computes:
                answered = first_token + request.output_tokens / self._keys.decode_tokens_per_second
            else:
                answered = monotonic()

    async def replay(self, requests: Iterable[tuple[float, Request]]) -> None:
        """Send each request so many seconds after the start, whatever has become of the earlier ones."""
        for seconds, request in requests:
            due = self._clock.began + seconds
            if not await self._clock.admits(due):
                return
            self.tasks.create_task(self._serve(request, due))

    async def _reread(self, own: TurnFile, times: int) -> bool:
        """Read a turn's own file, and return whether there was time to finish."""
        for _ in range(times):
            if self._clock.has_ended:
                return False
            if not self._cache.look_up([own.hash]):  # It has been evicted, and MLPerf's tool then writes it again.
                await self._store([own.hash], own.tokens)
                break
            with self._tracks.span("reread"):
                await self._cache.load([own.hash], own.tokens * self._bytes_per_token, promotes=False)
        return True

    async def _serve_mlperf(self, turn: MlperfTurn, due: float) -> None:
        stats = self._stats
        with self._loading(due) as hits:
            stats.blocks_requested += len(turn.earlier) + 1
            for earlier in turn.earlier:
                if self._cache.look_up([earlier.hash]):
                    hits.append(earlier.hash)
                    stats.loaded_tokens += earlier.tokens
                    await self._load([earlier.hash], earlier.tokens, promotes=False)
        stats.first_tokens.add(monotonic() - due)
        await self._store([turn.own.hash], turn.own.tokens)
        if await self._reread(turn.own, turn.rereads):
            stats.requests_finished += 1
            stats.output_tokens += turn.output_tokens

    async def converse_as_mlperf(self, turns: Iterable[MlperfTurn]) -> None:
        """In each turn, read the earlier ones that are still cached, write this one, and read it again and again."""
        answered = self._clock.began
        for turn in turns:
            due = answered + turn.think_seconds
            if not await self._clock.admits(due):
                return
            try:
                await self._serve_mlperf(turn, due)
            finally:
                answered = monotonic()
                self._stats.storage_times.add(answered - due)
