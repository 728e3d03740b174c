"""One epoch's coroutines: plan and start windows, collect them in order, shuffle, preprocess, and queue."""

import asyncio
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dlio._native import prng
from dlio._native.columns import ID, Bytes, Ints
from dlio._native.order import Interleaver
from dlio.meters.stats import PipelineStats
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.fetch import Fetcher
from dlio.pipeline.queue import BoundedQueue
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.read_ahead import samples_read_ahead
from dlio.pipeline.shuffle import ShuffleBuffer
from dlio.storage.engines.pread import Engine
from dlio.workload.times import Duration

_WINDOW_SECONDS = 0.005  # long beside the cost of scheduling a window, and short beside a wait that a user would notice
_LONGEST_WINDOW_SECONDS = 0.04  # which windows grow to as an epoch goes on, and waiting for one matters less
_JOBS_A_THREAD = 4  # started and not yet collected
_REPLAYED_AT_ONCE = 8192  # samples, of which only the table takes memory
_PREPROCESS_TIMES = 65521  # drawn once; a sample's id picks one, so that threads and timing do not change it
_NO_FILES = np.empty(0, np.int64)


class ReadyBatches(NamedTuple):
    """Whole batches, and the room in the queue that taking the last of them frees."""

    samples: SampleTable
    held_bytes: int
    held_batches: int


class _Window(NamedTuple):
    jobs: list[asyncio.Future[None]]
    finish: Callable[[], SampleTable]
    held_bytes: int
    held_batches: int
    started: float
    last: bool


class Stages:
    """Lives for one epoch, on the event loop's thread."""

    def __init__(
        self,
        context: EpochContext,
        engine: Engine,
        queue: BoundedQueue[ReadyBatches],
        stopped: threading.Event,
        reading: PipelineStats,
    ) -> None:
        index = context.index
        settings = context.settings
        sampler = context.sampler
        sizing = context.sizing
        reader = settings.reader
        pool = context.pool
        join = context.join
        self._settings = settings
        self._sampler = sampler
        self._sizing = sizing
        self._queue = queue
        self._stopped = stopped
        self._batch = reader.batch_size
        self._threads = reader.computation_threads or reader.read_threads
        stream = reader.access == "stream"
        # Unshuffled `indexed` order is that of one file at a time, which lets compressed files be read only once.
        in_order = stream or (index.stream_compressed and sampler.shuffle_key is None)
        self._interleaver = Interleaver(sampler.runs(), (stream and reader.interleave_files) or 1) if in_order else None
        self._shuffle = None
        self._to_read = sampler.size
        if stream and sampler.shuffle_key is not None and sampler.size:
            self._shuffle = ShuffleBuffer(min(reader.shuffle_size, sampler.dealt), sampler.shuffle_key, pool)
            self._to_read = min(
                sampler.size + reader.shuffle_size, sampler.dealt
            )  # an epoch that is cut short fills it too
        self._loading = reading.loading
        if 0 < sampler.size < sampler.dealt:
            reading.useful_share = sampler.size / min(sampler.size + samples_read_ahead(index, settings), sampler.dealt)
        self.range_reader = RangeReader(context, engine, in_order=in_order)
        self.rounds = join(self.range_reader) if join else None
        self._fetcher = Fetcher(context, self.range_reader, self.rounds)
        # Where the size of a window has no bearing on the requests, it follows the storage's pace: a slow one then
        # delivers batch by batch. Elsewhere it is fixed, so that timing never changes the I/O.
        unbound = not join and (index.count_each == 1 or not (stream or index.stream_compressed or index.together > 1))
        self._paced = unbound and settings.train.overlap
        step_batches = 1 if self._paced else settings.train.accelerators_per_rank
        self._window_batches = step_batches if unbound else sizing.window_batches
        self._windows: asyncio.Queue[_Window] = asyncio.Queue()
        self._preprocessing: asyncio.Queue[tuple[list[asyncio.Future[None]], ReadyBatches] | None] = asyncio.Queue(
            _JOBS_A_THREAD * self._threads
        )
        timing = Duration.of(settings, "reader.preprocess_time")
        key = prng.derive(settings.train.seed, "preprocess")
        self._preprocess_times = timing.draw(key, _PREPROCESS_TIMES) if timing.varies else np.array([timing.mean])
        self._jobs_out = 0
        self._collected = asyncio.Event()
        self.preprocess_seconds = 0.0
        self.active_seconds = 0.0

    async def read(self, keep: Callable[[SampleTable], None] | None) -> None:
        """Read this rank's share into the queue. `keep` is given all that is delivered."""
        if self._sampler.size:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._start_windows())
                group.create_task(self._collect_windows(keep))
                group.create_task(self._finish_preprocessing())

    async def replay(self, rows: Callable[[int, int], Ints], buffers: dict[int, Bytes]) -> None:
        """Deliver samples that are already in memory. `rows` gives the table of those from one position to another."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._finish_preprocessing())
            step = max(1, _REPLAYED_AT_ONCE // self._batch) * self._batch
            size = self._sampler.size
            for start in range(0, size, step):
                await self._queue.reserve(0, self._sizing.window_batches)
                part = SampleTable(rows(start, min(start + step, size)), buffers)
                await self._deliver(ReadyBatches(part, 0, self._sizing.window_batches))
            await self._preprocessing.put(None)

    async def _start_windows(self) -> None:
        position = 0
        size = self._to_read
        batch = self._batch
        absorbed = self._shuffle.size if self._shuffle else 0
        most_jobs = _JOBS_A_THREAD * max(self._threads, self._settings.reader.read_threads)
        while position < size:
            while self._jobs_out >= most_jobs:
                self._collected.clear()
                await self._collected.wait()
            # Windows end where the shuffle buffer, having absorbed its fill, lets out whole batches.
            count = min(self._window_batches * batch - (position - absorbed) % batch, size - position)
            if self._interleaver:
                ids, ended_files = self._interleaver.take(count)
            else:
                ids = self._sampler.ids(position, position + count)
                ended_files = _NO_FILES
            plan = self._fetcher.plan(ids)
            batches = -(-count // batch)
            await self._queue.reserve(plan.held_bytes, batches)
            started = time.perf_counter()
            self._loading.begin(started)
            jobs, finish = self._fetcher.start(plan, ended_files)
            position = position + count
            self._jobs_out = self._jobs_out + len(jobs)
            self._windows.put_nowait(_Window(jobs, finish, plan.held_bytes, batches, started, position == size))
            del jobs, finish  # or they would keep the window's buffer for as long as the next one waits

    async def _collect_windows(self, keep: Callable[[SampleTable], None] | None) -> None:
        last = False
        collected_at = 0.0
        owed = self._sampler.size
        while not last:
            window = await self._windows.get()
            for job in window.jobs:
                await job
            now = time.perf_counter()
            took = now - max(window.started, collected_at)
            self.active_seconds += took
            self._loading.end(now)
            if self._paced:
                wanted = min(max(self.active_seconds / 16, _WINDOW_SECONDS), _LONGEST_WINDOW_SECONDS)
                fitting = window.held_batches * wanted / max(took, 1e-6)
                self._window_batches = max(1, int(min(fitting, 4 * window.held_batches, self._sizing.window_batches)))
            last = window.last
            collected_at = now
            self._jobs_out = self._jobs_out - len(window.jobs)
            self._collected.set()
            samples = self._shuffle.push(window.finish(), last=last) if self._shuffle else window.finish()
            if len(samples.table) > owed:
                samples = SampleTable(samples.table[:owed], samples.buffers)
            owed -= len(samples.table)
            if keep:
                keep(samples)
            await self._deliver(ReadyBatches(samples, window.held_bytes, window.held_batches))
            del window, samples
        await self._preprocessing.put(None)

    async def _deliver(self, delivery: ReadyBatches) -> None:
        (table, buffers) = delivery.samples
        reader = self._settings.reader
        if not len(table):
            self._queue.release(delivery.held_bytes, delivery.held_batches)
            return
        if not reader.preprocess_time:
            self._queue.put(delivery)
            return
        batches = int(_WINDOW_SECONDS * self._threads / reader.preprocess_time / self._batch)
        step = self._batch * (
            max(1, batches) if self._settings.train.overlap else self._settings.train.accelerators_per_rank
        )
        for start in range(0, len(table), step):
            await self._queue.turn()
            part = SampleTable(table[start : start + step], buffers)
            shares = np.array_split(part.table[:, ID], min(self._threads, len(part.table)))
            self._loading.begin(time.perf_counter())
            jobs = [self.range_reader.run(partial(self._preprocess, ids)) for ids in shares]
            final = start + step >= len(table)
            await self._preprocessing.put(
                (jobs, delivery._replace(samples=part) if final else ReadyBatches(part, 0, 0))
            )
            if not self._settings.train.overlap:
                await self._preprocessing.join()

    def _preprocess(self, ids: Ints) -> None:
        start = time.perf_counter()
        self._stopped.wait(self._preprocess_times[ids % len(self._preprocess_times)].sum())
        seconds = time.perf_counter() - start
        self.preprocess_seconds += seconds
        if trace := self.range_reader.engine.trace:
            trace.span("preprocess", start, start + seconds)

    async def _finish_preprocessing(self) -> None:
        while entry := await self._preprocessing.get():
            for job in entry[0]:
                await job
            self._loading.end(time.perf_counter())
            self._queue.put(entry[1])
            self._preprocessing.task_done()
            del entry
