"""Reads windows with the native `ReaderPool`, for which the event loop plans many at a time."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

import numpy as np

from dlio._native.columns import AT, LENGTH, Bytes, Ints
from dlio._native.reader_pool import ReaderPool
from dlio._native.windows import PlannedWindows
from dlio.formats.base import DecodeTask
from dlio.futures import settle_from_thread
from dlio.pipeline.decoding import JobDecoder, JobOutput, decodes_apart
from dlio.pipeline.delivery import pipeline_decodes_images
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.queue import CHECK_SECONDS, ReadyBatches
from dlio.pipeline.requests import request_rules
from dlio.pipeline.sizing import SAMPLE_OVERHEAD_BYTES
from dlio.pipeline.window_order import WindowOrder
from dlio.storage.engines.pread import Engine, PoolReader

# A plan costs the same few calls whatever its size. It is bounded by the memory of its tables, and by how late the
# windows then follow a change in the storage's speed.
_PLANNED_SAMPLES = 8192
_PLANNED_WINDOWS = 64
_FIRST_PLANNED_WINDOWS = 4
# Jobs cost so little here that they can be small enough for the buffers in use to stay in the CPU's cache.
_JOB_BYTES = 1 << 20


def pool_reader(context: EpochContext, engine: Engine) -> PoolReader | None:
    """Return the engine's reader, if the threads that call it have nothing to do but read and decode one key."""
    index = context.index
    settings = context.settings
    needs_event_loop = (
        context.join
        or index.stream_compressed
        or index.by_library
        or index.fields
        or settings.reader.preprocess_time
        or not settings.train.overlap
        or decodes_apart(context, engine)
        or pipeline_decodes_images(index, settings)  # Their sizes are estimated anew for each window.
    )
    return engine.pool_reader() if context.reads and context.sampler.size and not needs_event_loop else None


class _AwaitablePool(ReaderPool):
    """A pool whose consumer may be a coroutine of any event loop."""

    consumer: asyncio.Future[None] | None = None

    def wake_consumer(self) -> None:
        if consumer := self.consumer:
            settle_from_thread(consumer)

    def end(self, failure: BaseException | None = None) -> None:
        super().end(failure)
        self.wake_consumer()

    async def ready(self, check: Callable[[], None]) -> None:
        """Wait until `get` would not block."""
        while True:
            self.consumer = asyncio.get_running_loop().create_future()
            if self.is_ready():
                self.consumer = None
                return
            await asyncio.wait((self.consumer,), timeout=CHECK_SECONDS)
            check()


def _decode(
    context: EpochContext,
    decoder: JobDecoder,
    samples: Ints,
    pieces: Ints,
    raw: Bytes,
    buffer: Bytes,
    places: Ints | range,
) -> None:
    """Decode a job into its window's buffer, on a reader's thread."""
    if not decoder.resized_bytes:
        decoder.decode(DecodeTask(samples, pieces, raw, buffer), None)
        return
    out = raw
    if context.index.copies:
        ends = np.cumsum(samples[:, LENGTH])
        samples[:, AT] = ends - samples[:, LENGTH]
        out = context.job_pool.take(int(ends[-1]))
    rows = np.arange(places.start, places.stop) if isinstance(places, range) else places
    decoder.decode(DecodeTask(samples, pieces, raw, out), JobOutput({}, 0, rows, buffer))


class NativeWindows:
    """One epoch's windows, on the event loop's thread. Its readers wait from the start, for what `run` plans.

    The consumer takes them straight from `pool`, or else `collect` gives them in their order.
    """

    def __init__(
        self, context: EpochContext, order: WindowOrder, engine: Engine, reader: PoolReader, decoder: JobDecoder
    ) -> None:
        self._context = context
        self._order = order
        order.keep_within(int(engine.threads * _JOB_BYTES / max(context.sizing.sample_bytes, 1)))
        self._resized_bytes = decoder.resized_bytes
        self._rules = request_rules(context, context.block, engine.threads)
        self._threads = engine.threads
        self._planned_windows = 0
        self._measured = (0, 0.0)  # the batches that were finished at the last plan, and in what time
        self._woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.pool = _AwaitablePool(
            reader,
            decoder.native_decoder(),
            partial(_decode, context, decoder),
            wake_fd=self._wake_fd,
            readers=engine.threads,
            cores=engine.threads_at_once(),
            most_bytes=context.sizing.queue_bytes,
            most_batches=context.sizing.queue_batches,
        )
        try:
            self._loop.add_reader(self._wake_fd, self._wake)
            decoding_threads = engine.threads_at_once() if engine.native_reader() else 0
            self._readers = engine.run_on_every_thread(self.pool.serve, more=decoding_threads)
        except BaseException:
            self.close()
            raise

    def _wake(self) -> None:
        os.eventfd_read(self._wake_fd)
        self._woken.set()
        self.pool.wake_consumer()

    @property
    def active_seconds(self) -> float:
        return self.pool.seconds_at(0)

    async def run(self) -> None:
        """Return once every window has been read. A reader's failure ends this at once."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._plan_all())
            await asyncio.gather(*self._readers)

    async def run_for_collect(self) -> None:
        """As `run`, but it is `collect` that raises a failure, after the windows that came before."""
        try:
            await self.run()
        except Exception as failure:
            self.pool.end(failure)

    async def _plan_all(self) -> None:
        while not self._order.is_done:
            self.pool.add(self._plan(), self._order.is_done)
            while not (self.pool.wants_windows or self._order.is_done):
                self._woken.clear()
                await self._woken.wait()

    def _windows_at_once(self) -> int:
        """Begin with few, so that reading starts early, but with enough for every thread."""
        if self._context.index.samples_per_chunk > 1:  # Samples share pieces, which must not cross windows.
            return 1
        samples = self._order.window_samples
        wanted = min(_FIRST_PLANNED_WINDOWS + self._planned_windows, _PLANNED_WINDOWS, _PLANNED_SAMPLES // samples)
        return max(wanted, -(-self._threads // samples))

    def _plan(self) -> PlannedWindows:
        context = self._context
        index = context.index
        batches = self.pool.finished_batches
        if batches > self._measured[0]:
            seconds = self.pool.seconds_at(self._loop.time())
            self._order.adapt(batches - self._measured[0], seconds - self._measured[1], seconds)
            self._measured = (batches, seconds)
        bounds, ids, places, ended = self._order.take_several(self._windows_at_once())
        samples = index.find(ids)
        plan = PlannedWindows(
            self._rules,
            samples,
            index.locate(samples),
            bounds,
            places,
            ended,
            pool=context.pool,
            job_pool=context.job_pool,
            copies=index.copies,
            resized_bytes=self._resized_bytes,
            batch_size=context.settings.reader.batch_size,
            most_batches=self._order.most_batches,
            overhead_bytes=SAMPLE_OVERHEAD_BYTES,
            first_serial=1 + self._planned_windows,
        )
        self._planned_windows += plan.window_count
        return plan

    async def collect(self) -> ReadyBatches:
        await self.pool.ready(lambda: None)
        queued = self.pool.get(lambda: None)
        assert queued  # A pool that is collected from ends only with a failure.
        return ReadyBatches(*queued[0])

    def close(self) -> None:
        self.pool.stop()
        self._loop.remove_reader(self._wake_fd)
        os.close(self._wake_fd)
