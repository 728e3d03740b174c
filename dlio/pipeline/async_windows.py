"""Reads windows with a future for each job. Every engine and every layout can be read so."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from dlio.meters.busy_clock import BusyClock
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.fetch_keys import KeysFetcher
from dlio.pipeline.queue import BoundedQueue, ReadyBatches
from dlio.pipeline.sizing import JOBS_A_THREAD
from dlio.pipeline.window_order import WindowOrder


class _Window(NamedTuple):
    """A window whose jobs have started. Once they are done, `finish` returns its samples."""

    jobs: list[asyncio.Future[None]]
    finish: Callable[[], SampleTable]
    held_bytes: int
    held_batches: int
    started: float


class AsyncWindows:
    """One epoch's windows, on the event loop's thread. `run` starts them, and `collect` gives them in their order."""

    def __init__(
        self,
        order: WindowOrder,
        fetcher: KeysFetcher,
        queue: BoundedQueue,
        loading: BusyClock,
        *,
        batch_size: int,
        threads: int,
    ) -> None:
        self._order = order
        self._fetcher = fetcher
        self._queue = queue
        self._loading = loading
        self._batch_size = batch_size
        self._most_jobs = JOBS_A_THREAD * threads
        self._windows: asyncio.Queue[_Window] = asyncio.Queue()
        self._uncollected_jobs = 0
        self._collected = asyncio.Event()
        self._collected_at = 0.0
        self.active_seconds = 0.0

    async def run(self) -> None:
        while not self._order.is_done:
            while self._uncollected_jobs >= self._most_jobs:
                self._collected.clear()
                await self._collected.wait()
            plan = self._fetcher.plan_next(self._order)
            batches = -(-plan.samples // self._batch_size)
            await self._queue.reserve(plan.held_bytes, batches)
            started = time.perf_counter()
            self._loading.begin(started)
            fetching = plan.start()
            self._uncollected_jobs += len(fetching.jobs)
            self._windows.put_nowait(_Window(fetching.jobs, fetching.finish, plan.held_bytes, batches, started))
            del plan, fetching  # They would keep the window's buffers for as long as the next one waits.

    async def collect(self) -> ReadyBatches:
        window = await self._windows.get()
        for job in window.jobs:
            await job
        now = time.perf_counter()
        took = now - max(window.started, self._collected_at)
        self.active_seconds += took
        self._loading.end(now)
        self._order.adapt(window.held_batches, took, self.active_seconds)
        self._collected_at = now
        self._uncollected_jobs -= len(window.jobs)
        self._collected.set()
        return ReadyBatches.of(*window.finish(), window.held_bytes, window.held_batches)
