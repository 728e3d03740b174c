"""One epoch's coroutines: plan and start windows, collect them in order, shuffle, preprocess, and queue.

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
from typing import NamedTuple

import numpy as np

from dlio._native import prng
from dlio._native.columns import ID, Bytes, Ints
from dlio._native.order import Interleaver
from dlio.meters.stats import PipelineStats
from dlio.pipeline.batch import SampleTable
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.fetch_keys import KeysFetcher
from dlio.pipeline.queue import BoundedQueue
from dlio.pipeline.range_reader import RangeReader
from dlio.pipeline.read_ahead import samples_read_ahead
from dlio.pipeline.shuffle import ShuffleBuffer
from dlio.pipeline.skipping import Skipper
from dlio.storage.engines.pread import Engine
from dlio.workload.times import TimeDistribution

# Reading a window should take long beside the cost of scheduling it, and less than a wait that a user would notice.
_WINDOW_SECONDS = 0.005
_LONGEST_WINDOW_SECONDS = 0.04  # Windows grow to this as an epoch goes on, and waiting for one matters less.
_JOBS_A_THREAD = 4  # So many may be started and not yet collected.
_REPLAYED_SAMPLES_AT_ONCE = 8192  # Only their table takes memory.
_PREPROCESS_TIMES = 65521  # So many are drawn. A sample's id picks one, so threads and timing do not change it.
_NO_FILES = np.empty(0, np.int64)


class ReadyBatches(NamedTuple):
    """Whole batches, and the room in the queue that taking the last of them frees."""

    samples: SampleTable
    held_bytes: int
    held_batches: int


class _Window(NamedTuple):
    """A window whose jobs have started. Once they are done, `finish` returns its samples."""

    jobs: list[asyncio.Future[None]]
    finish: Callable[[], SampleTable]
    held_bytes: int
    held_batches: int
    started: float
    last: bool


class Stages:
    """The stages that fill the queue, for one epoch, on the event loop's thread."""

    def __init__(
        self,
        context: EpochContext,
        engine: Engine,
        queue: BoundedQueue[ReadyBatches],
        stopped: threading.Event,
        stats: PipelineStats,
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
        self._batch_size = reader.batch_size
        self._threads = reader.computation_threads or reader.read_threads
        stream = reader.access == "stream"
        # Unshuffled `indexed` order is that of one file at a time, which lets compressed files be read only once.
        in_order = stream or (index.stream_compressed and sampler.shuffle_key is None)
        self._interleaver = Interleaver(sampler.runs(), (stream and reader.interleave_files) or 1) if in_order else None
        self._shuffle = None
        self._to_read = sampler.size
        if stream and sampler.shuffle_key is not None and sampler.size:
            size = min(reader.shuffle_size, sampler.dealt)
            self._shuffle = ShuffleBuffer(size, sampler.shuffle_key, pool, len(index.key_indexes()))
            # An epoch that is cut short still fills the shuffle buffer, as the start of a whole one would.
            self._to_read = min(sampler.size + reader.shuffle_size, sampler.dealt)
        self.spare_samples = self._to_read - sampler.size  # They take the places of damaged ones.
        self._loading = stats.loading
        if 0 < sampler.size < sampler.dealt:
            stats.useful_share = sampler.size / min(sampler.size + samples_read_ahead(index, settings), sampler.dealt)
        self.range_reader = RangeReader(context, engine, in_order=in_order)
        self.rounds = join(self.range_reader) if join else None
        self._skipper = Skipper(reader.batch_size, stats.skipped) if reader.on_error == "skip" else None
        on_damage = self._skipper.note if self._skipper else None
        self._fetcher = KeysFetcher(context, self.range_reader, self.rounds, on_damage)
        # Where the size of a window has no bearing on the requests, it adapts to the storage's speed, and slow
        # storage delivers batch by batch. Elsewhere it is fixed, so that timing never changes the I/O.
        grouped = any(part.stream_compressed or part.samples_per_chunk > 1 for part in index.key_indexes())
        any_size = not join and (index.count_each == 1 or not (stream or grouped))
        self._adapts_windows = any_size and settings.train.overlap
        step_batches = 1 if self._adapts_windows else settings.train.accelerators_per_rank
        self._window_batches = step_batches if any_size else sizing.window_batches
        self._windows: asyncio.Queue[_Window] = asyncio.Queue()
        self._preprocessing: asyncio.Queue[tuple[list[asyncio.Future[None]], ReadyBatches] | None] = asyncio.Queue(
            _JOBS_A_THREAD * self._threads
        )
        timing = TimeDistribution.of(settings, "reader.preprocess_time")
        key = prng.derive(settings.train.seed, "preprocess")
        self._preprocess_times = timing.draw(key, _PREPROCESS_TIMES) if timing.varies else np.array([timing.mean])
        self._uncollected_jobs = 0
        self._collected = asyncio.Event()
        self.preprocess_seconds = 0.0
        self.active_seconds = 0.0

    async def read(self, keep: Callable[[SampleTable], None] | None) -> None:
        """Read this rank's shard into the queue. `keep` is given all that is delivered."""
        if self._sampler.size:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._start_windows())
                group.create_task(self._collect_windows(keep))
                group.create_task(self._finish_preprocessing())

    async def replay(self, rows: Callable[[int, int], Ints], buffers: dict[int, Bytes]) -> None:
        """Deliver samples that are already in memory. `rows` gives the table of those from one position to another."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._finish_preprocessing())
            step = max(1, _REPLAYED_SAMPLES_AT_ONCE // self._batch_size) * self._batch_size
            size = self._sampler.size
            for start in range(0, size, step):
                await self._queue.reserve(0, self._sizing.window_batches)
                part = SampleTable(rows(start, min(start + step, size)), buffers)
                await self._deliver(ReadyBatches(part, 0, self._sizing.window_batches))
            await self._preprocessing.put(None)

    async def _start_windows(self) -> None:
        position = 0
        size = self._to_read
        batch = self._batch_size
        shuffle_size = self._shuffle.size if self._shuffle else 0
        most_jobs = _JOBS_A_THREAD * max(self._threads, self._settings.reader.read_threads)
        while position < size:
            while self._uncollected_jobs >= most_jobs:
                self._collected.clear()
                await self._collected.wait()
            # The shuffle buffer keeps the first samples, so a window must end where it lets out whole batches.
            count = min(self._window_batches * batch - (position - shuffle_size) % batch, size - position)
            if self._interleaver:
                ids, ended_files = self._interleaver.take(count)
            else:
                ids = self._sampler.ids(position, position + count)
                ended_files = _NO_FILES
            plans = self._fetcher.plan(ids)
            held_bytes = sum(plan.held_bytes for plan in plans)
            batches = -(-count // batch)
            await self._queue.reserve(held_bytes, batches)
            started = time.perf_counter()
            self._loading.begin(started)
            fetching = self._fetcher.start(plans, ended_files)
            position += count
            self._uncollected_jobs += len(fetching.jobs)
            self._windows.put_nowait(
                _Window(fetching.jobs, fetching.finish, held_bytes, batches, started, position == size)
            )
            del fetching  # It would keep the window's buffer for as long as the next one waits.

    async def _collect_windows(self, keep: Callable[[SampleTable], None] | None) -> None:
        last = False
        collected_at = 0.0
        undelivered = self._sampler.size
        while not last:
            window = await self._windows.get()
            for job in window.jobs:
                await job
            now = time.perf_counter()
            took = now - max(window.started, collected_at)
            self.active_seconds += took
            self._loading.end(now)
            if self._adapts_windows:
                self._adapt_window_size(window.held_batches, took)
            last = window.last
            collected_at = now
            self._uncollected_jobs -= len(window.jobs)
            self._collected.set()
            samples = self._batched(window.finish(), last=last)
            if len(samples.table) > undelivered:
                samples = SampleTable(samples.table[:undelivered], samples.buffers)
            undelivered -= len(samples.table)
            if keep:
                keep(samples)
            await self._deliver(ReadyBatches(samples, window.held_bytes, window.held_batches))
            del window, samples
        await self._preprocessing.put(None)

    def _batched(self, samples: SampleTable, *, last: bool) -> SampleTable:
        """Return the whole batches that a window's samples let out."""
        if self._skipper:
            samples = self._skipper.without_damaged(samples)
        if self._shuffle:
            samples = self._shuffle.push(samples, last=last)
        return self._skipper.whole_batches(samples, last=last) if self._skipper else samples

    def _adapt_window_size(self, batches: int, seconds: float) -> None:
        """Size the next windows from the last one, which took `seconds` for so many `batches`."""
        wanted_seconds = min(max(self.active_seconds / 16, _WINDOW_SECONDS), _LONGEST_WINDOW_SECONDS)
        fitting = batches * wanted_seconds / max(seconds, 1e-6)
        self._window_batches = max(1, int(min(fitting, 4 * batches, self._sizing.window_batches)))

    async def _deliver(self, ready: ReadyBatches) -> None:
        """Queue the batches, or start preprocessing them, a few at a time so that the first come early."""
        table, buffers = ready.samples
        reader = self._settings.reader
        if not len(table):
            self._queue.release(ready.held_bytes, ready.held_batches)
            return
        if not reader.preprocess_time:
            self._queue.put(ready)
            return
        if self._settings.train.overlap:
            batches = max(1, int(_WINDOW_SECONDS * self._threads / reader.preprocess_time / self._batch_size))
        else:
            batches = self._settings.train.accelerators_per_rank
        step = batches * self._batch_size
        for start in range(0, len(table), step):
            await self._queue.turn()
            part = SampleTable(table[start : start + step], buffers)
            ids_by_thread = np.array_split(part.table[:, ID], min(self._threads, len(part.table)))
            self._loading.begin(time.perf_counter())
            jobs = [self.range_reader.run(partial(self._preprocess, ids)) for ids in ids_by_thread]
            final = start + step >= len(table)
            await self._preprocessing.put((jobs, ready._replace(samples=part) if final else ReadyBatches(part, 0, 0)))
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
