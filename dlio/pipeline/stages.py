"""One epoch's coroutines: read windows, collect them in order, shuffle, preprocess, and queue.

The package uses these terms on the way from a file to a step:

- A *piece* is a range of a file that a format needs for a sample.
- A *request* is a range that the engine reads into a buffer. It covers one or more pieces.
- A *job* is the requests that one thread reads and decodes in one go.
- A *window* is the next few batches of the sample order. Its jobs start together, and share one buffer.
- A *round* is one window of each of the ranks that read together.
- A *batch* is the samples that one accelerator takes in one step.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from dlio._native import prng
from dlio._native.columns import ID, Bytes, Ints
from dlio.meters.busy_clock import BusyClock
from dlio.meters.stats import PipelineStats
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.native_windows import NativeWindows, pool_reader
from dlio.pipeline.queue import BatchQueue, BoundedQueue, ReadyBatches, Room
from dlio.pipeline.read_ahead import samples_read_ahead
from dlio.pipeline.shuffle import ShuffleBuffer
from dlio.pipeline.sizing import JOBS_A_THREAD
from dlio.pipeline.skipping import Skipper
from dlio.pipeline.window_order import WINDOW_SECONDS, WindowOrder
from dlio.storage.engines.pread import Engine
from dlio.workload.times import TimeDistribution

if TYPE_CHECKING:
    from dlio.pipeline.async_windows import AsyncWindows

_REPLAYED_SAMPLES_AT_ONCE = 8192  # Only their table takes memory.
_PREPROCESS_TIMES = 65521  # So many are drawn. A sample's id picks one, so threads and timing do not change it.


class Stages:
    """The stages that fill the queue, for one epoch, on the event loop's thread.

    The consumer takes batches from `output`, and releases their `room`. Both are `queue`, unless a native pool reads.
    That has its own room, and is the output too where no stage follows the reading.
    """

    def __init__(
        self, context: EpochContext, engine: Engine, queue: BoundedQueue, stopped: threading.Event, stats: PipelineStats
    ) -> None:
        index = context.index
        settings = context.settings
        sampler = context.sampler
        reader = settings.reader
        self._settings = settings
        self._sampler = sampler
        self._sizing = context.sizing
        self._keep = context.keep
        self._queue = queue
        self._stopped = stopped
        self._stats = stats
        self._batch_size = reader.batch_size
        self._threads = reader.computation_threads or reader.read_threads
        order = WindowOrder(context)
        self._to_read = order.samples
        self._shuffle = None
        if order.shuffle_size and sampler.shuffle_key is not None:
            key_count = len(index.key_indexes())
            self._shuffle = ShuffleBuffer(order.shuffle_size, sampler.shuffle_key, context.pool, key_count)
        self.spare_samples = order.samples - sampler.size  # They take the places of damaged ones.
        if 0 < sampler.size < sampler.dealt:
            stats.useful_share = sampler.size / min(sampler.size + samples_read_ahead(index, settings), sampler.dealt)
        self._skipper = Skipper(reader.batch_size, stats.skipped) if reader.on_error == "skip" else None
        on_damage = self._skipper.note if self._skipper else None
        self._preprocessing: asyncio.Queue[tuple[list[asyncio.Future[None]], ReadyBatches] | None] = asyncio.Queue(
            JOBS_A_THREAD * self._threads
        )
        timing = TimeDistribution.of(settings, "reader.preprocess_time")
        key = prng.derive(settings.train.seed, "preprocess")
        self._preprocess_times = timing.draw(key, _PREPROCESS_TIMES) if timing.varies else np.array([timing.mean])
        self._loading = BusyClock()
        self.room: Room = queue
        self.output: BatchQueue = queue
        self.rounds = None
        self._windows: AsyncWindows | NativeWindows
        self._range_reader = None
        if native := pool_reader(context, engine):
            self._windows = NativeWindows(context, order, engine, native, on_damage)
            self.room = self._windows.pool
            stats.loading = self._windows.pool
            if not (self._shuffle or self._skipper or self._keep):
                self.output = self._windows.pool
        else:
            # Most runs do not need these, and importing them is a fiftieth of the start-up.
            from dlio.pipeline import async_windows, fetch_keys, range_reader

            self._range_reader = range_reader.RangeReader(context, engine, in_order=order.is_in_order)
            self.rounds = context.join(self._range_reader) if context.join else None
            fetcher = fetch_keys.KeysFetcher(context, self._range_reader, self.rounds, on_damage)
            threads = max(self._threads, reader.read_threads)
            self._windows = async_windows.AsyncWindows(
                order, fetcher, queue, self._loading, batch_size=reader.batch_size, threads=threads
            )
            stats.loading = self._loading
        self.engine = engine

    async def read(self) -> None:
        """Read this rank's shard into the queue."""
        if self.output is not self._queue:
            await self._windows.run()
        elif self._sampler.size:
            async with asyncio.TaskGroup() as group:
                windows = self._windows
                group.create_task(windows.run_for_collect() if isinstance(windows, NativeWindows) else windows.run())
                group.create_task(self._collect_windows())
                group.create_task(self._finish_preprocessing())

    async def close(self, aborting: asyncio.Future[None]) -> None:
        """End the work that is under way, and note its times. A rank that reads for others first serves them."""
        stats = self._stats
        stats.loading = BusyClock(stats.loading.seconds_at(time.perf_counter()))
        if isinstance(self._windows, NativeWindows):
            self.engine.stop()
            self._windows.close()
            stats.decode_seconds = self._windows.pool.decode_seconds
        stats.active_seconds = self._windows.active_seconds
        if self._range_reader:
            try:
                if self.rounds:
                    stats.sharing = self.rounds.stats
                    await self.rounds.leave(aborting)
            finally:
                await self._range_reader.close()
            stats.decode_seconds = self._range_reader.decode_seconds

    async def replay(self, rows: Callable[[int, int], Ints], buffers: dict[int, Bytes]) -> None:
        """Deliver samples that are already in memory. `rows` gives the table of those from one position to another."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._finish_preprocessing())
            step = max(1, _REPLAYED_SAMPLES_AT_ONCE // self._batch_size) * self._batch_size
            size = self._sampler.size
            for start in range(0, size, step):
                await self._queue.reserve(0, self._sizing.window_batches)
                table = rows(start, min(start + step, size))
                await self._deliver(ReadyBatches.of(table, buffers, 0, self._sizing.window_batches))
            await self._preprocessing.put(None)

    async def _collect_windows(self) -> None:
        uncollected = self._to_read
        undelivered = self._sampler.size
        while uncollected:
            window = await self._windows.collect()
            uncollected -= len(window.table)
            samples = self._batched(SampleTable(window.table, window.buffers), last=not uncollected)
            if len(samples.table) > undelivered:
                samples = SampleTable(samples.table[:undelivered], samples.buffers)
            undelivered -= len(samples.table)
            if self._keep:
                self._keep(samples)
            if samples.table is not window.table:
                window = ReadyBatches.of(*samples, window.held_bytes, window.held_batches)
            await self._deliver(window)
            del window, samples
        await self._preprocessing.put(None)

    def _batched(self, samples: SampleTable, *, last: bool) -> SampleTable:
        """Return the whole batches that a window's samples let out."""
        if self._skipper:
            samples = self._skipper.without_damaged(samples)
        if self._shuffle:
            samples = self._shuffle.push(samples, last=last)
        return self._skipper.whole_batches(samples, last=last) if self._skipper else samples

    async def _deliver(self, ready: ReadyBatches) -> None:
        """Queue the batches, or start preprocessing them, a few at a time so that the first come early."""
        table = ready.table
        reader = self._settings.reader
        if not len(table):
            self.room.release(ready.held_bytes, ready.held_batches)
            return
        if not reader.preprocess_time:
            self._queue.put(ready)
            return
        if self._settings.train.overlap:
            batches = max(1, int(WINDOW_SECONDS * self._threads / reader.preprocess_time / self._batch_size))
        else:
            batches = self._settings.train.accelerators_per_rank
        assert self._range_reader
        step = batches * self._batch_size
        for start in range(0, len(table), step):
            await self._queue.turn()
            held = (ready.held_bytes, ready.held_batches) if start + step >= len(table) else ()
            part = ReadyBatches.of(table[start : start + step], ready.buffers, *held)
            ids_by_thread = np.array_split(part.table[:, ID], min(self._threads, len(part.table)))
            self._loading.begin(time.perf_counter())
            jobs = [self._range_reader.run(partial(self._preprocess, ids)) for ids in ids_by_thread]
            await self._preprocessing.put((jobs, part))
            if not self._settings.train.overlap:
                await self._preprocessing.join()

    def _preprocess(self, ids: Ints) -> None:
        start = time.perf_counter()
        self._stopped.wait(self._preprocess_times[ids % len(self._preprocess_times)].sum())
        seconds = time.perf_counter() - start
        self._stats.preprocess_seconds += seconds
        if trace := self.engine.trace:
            trace.span("preprocess", start, start + seconds)

    async def _finish_preprocessing(self) -> None:
        while entry := await self._preprocessing.get():
            for job in entry[0]:
                await job
            self._loading.end(time.perf_counter())
            self._queue.put(entry[1])
            self._preprocessing.task_done()
            del entry
