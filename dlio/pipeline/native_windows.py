"""Reads windows with the native `ReaderPool`, for which the event loop plans many at a time."""

import asyncio
import os
from collections.abc import Callable

from dlio._native.plans import Plan
from dlio._native.reader_pool import ReaderPool
from dlio.futures import settle_from_thread
from dlio.pipeline.decoding import OnDamage, decodes_apart
from dlio.pipeline.delivery import delivers_views, pipeline_decodes_images
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.native_plans import GroupPlans, RangePlans
from dlio.pipeline.queue import CHECK_SECONDS, ReadyBatches
from dlio.pipeline.window_order import WindowOrder
from dlio.storage.engines.pread import Engine, PoolReader

# Jobs cost so little here that they can be small enough for the buffers in use to stay in the CPU's cache.
_JOB_BYTES = 1 << 20


def _has_small_groups_in_order(context: EpochContext) -> bool:
    """Return whether samples are views of row groups, each of which one thread reads."""
    if not delivers_views(context.index, context.settings, in_rounds=bool(context.join)):
        return False
    from dlio.pipeline.group_loading import largest_job_bytes

    return context.sizing.sample_bytes * context.index.samples_per_chunk <= largest_job_bytes(context.settings.reader)


def pool_reader(context: EpochContext, engine: Engine) -> PoolReader | None:
    """Return the engine's reader, if the threads that call it have nothing to do but read and decode one key."""
    index = context.index
    settings = context.settings
    needs_event_loop = (
        context.join
        or (index.stream_compressed and not _has_small_groups_in_order(context))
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


class NativeWindows:
    """One epoch's windows, on the event loop's thread. Its readers wait from the start, for what `run` plans.

    The consumer takes them straight from `pool`, or else `collect` gives them in their order.
    """

    def __init__(
        self, context: EpochContext, order: WindowOrder, engine: Engine, reader: PoolReader, on_damage: OnDamage | None
    ) -> None:
        self._order = order
        order.keep_within(int(engine.threads * _JOB_BYTES / max(context.sizing.sample_bytes, 1)))
        kind = GroupPlans if context.index.stream_compressed else RangePlans
        self._plans = kind(context, order, engine.threads, on_damage)
        self._measured = (0, 0.0)  # the batches that were finished at the last plan, and in what time
        self._loop = asyncio.get_running_loop()
        self._all_planned: asyncio.Future[None] = self._loop.create_future()
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.pool = _AwaitablePool(
            reader,
            self._plans.native_decoder,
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
        if self.pool.wants_windows:
            self._supply()
        self.pool.wake_consumer()

    @property
    def active_seconds(self) -> float:
        return self.pool.seconds_at(0)

    async def run(self) -> None:
        """Return once every window has been read. A reader's failure ends this at once."""
        self._supply()
        await asyncio.gather(self._all_planned, *self._readers)

    async def run_for_collect(self) -> None:
        """As `run`, but it is `collect` that raises a failure, after the windows that came before."""
        try:
            await self.run()
        except Exception as failure:
            self.pool.end(failure)

    def _supply(self) -> None:
        """Give the pool more windows, until it has enough for now."""
        try:
            while not self._all_planned.done():
                self.pool.add(self._plan(), self._order.is_done)
                if self._order.is_done:
                    self._all_planned.set_result(None)
                elif not self.pool.wants_windows:
                    return
        except Exception as error:
            self._all_planned.set_exception(error)

    def _plan(self) -> Plan:
        batches = self.pool.finished_batches
        if batches > self._measured[0]:
            seconds = self.pool.seconds_at(self._loop.time())
            self._order.adapt(batches - self._measured[0], seconds - self._measured[1], seconds)
            self._measured = (batches, seconds)
        return self._plans.next_plan()

    async def collect(self) -> ReadyBatches:
        await self.pool.ready(lambda: None)
        queued = self.pool.get(lambda: None)
        assert queued  # A pool that is collected from ends only with a failure.
        return ReadyBatches(*queued[0])

    def close(self) -> None:
        self.pool.stop()
        self._loop.remove_reader(self._wake_fd)
        os.close(self._wake_fd)
