"""One epoch's batches, from an event loop that has its own thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial

from dlio._native.batches import BatchCutter
from dlio._native.columns import LENGTH, WIDTH
from dlio._native.meter import Meter
from dlio.dataset.order import steps_for
from dlio.errors import DlioError
from dlio.futures import OwnedLoop, settle, settle_from_thread
from dlio.meters.contention import pipeline_core_wait_seconds
from dlio.meters.stats import PipelineStats
from dlio.meters.tally import Totals
from dlio.meters.timeline import ReadProgress
from dlio.pipeline.batch import Batch
from dlio.pipeline.delivery import Delivery
from dlio.pipeline.epoch_context import EpochContext
from dlio.pipeline.queue import BatchQueue, BoundedQueue, Room
from dlio.pipeline.read_ahead import samples_read_ahead
from dlio.pipeline.source import BatchSource, Call
from dlio.pipeline.stages import Stages
from dlio.storage.engines.pread import Engine, calls_under_way
from dlio.threads import start_thread


class Epoch(BatchSource):
    """The batches of dlio's own reader pool.

    Its threads exist from the start, read nothing until `start`, and end with the last read or at `close`.
    """

    def __init__(self, context: EpochContext, produce: Callable[[Stages], Awaitable[None]]) -> None:
        index = context.index
        settings = context.settings
        sampler = context.sampler
        sizing = context.sizing
        self.delivery = Delivery.of(index, settings)
        self._batch_size = settings.reader.batch_size
        self.samples = sampler.size
        self.batches = -(-sampler.size // self._batch_size)
        self.steps = steps_for(settings, int(sampler.sizes.max()))  # of the rank that has the most
        self.samples_dropped = index.samples - int(sampler.sizes.sum())  # by all ranks
        self.serves_others = context.join is not None
        self.reading = PipelineStats(context.residency)  # complete once it is closed
        in_turn = not settings.train.overlap
        queue = BoundedQueue(sizing.queue_bytes, sizing.queue_batches, self._batch_size, in_turn=in_turn)
        self._queue: BatchQueue = queue  # The stages may put others in place of these two.
        self._room: Room = queue
        self._spare_samples = 0
        self._untaken_bytes = 0
        self._started = threading.Event()
        self._stopped = threading.Event()
        self._set_up = threading.Event()
        self._waiting: Callable[[], list[tuple[int, float]]] = list
        self._meters: list[Meter] = []
        self._metadata_calls: Callable[[], int] = int
        self._samples_read_ahead = partial(samples_read_ahead, index, settings)
        self._loop = OwnedLoop()
        # The first failure is reported. Jobs that failed after it, or because of it, have nothing to add.
        self._loop.set_exception_handler(lambda _loop, _context: None)
        self._closing: asyncio.Future[None] = self._loop.create_future()
        self._aborting: asyncio.Future[None] = self._loop.create_future()
        self._thread = start_thread("loop", lambda: self._run(self._main(context, queue, produce)))
        self._set_up.wait()
        self._cutter = BatchCutter(self._queue.get, self._room.release, Batch, self.delivery, self._batch_size)
        self.prefetched = self._cutter.prefetched

    def _run(self, main: Awaitable[None]) -> None:
        try:
            self._loop.run_until_complete(main)
        except BaseException as error:
            self._end(error)
        finally:
            self._loop.close()
            self._set_up.set()

    def _end(self, failure: BaseException | None) -> None:
        while isinstance(failure, BaseExceptionGroup):
            failure = failure.exceptions[0]
        if isinstance(failure, MemoryError):
            failure = DlioError(f"out of memory ({failure}). Lower reader.batch_size or reader.queue_bytes.")
        self._queue.end(failure)

    async def _main(
        self, context: EpochContext, queue: BoundedQueue, produce: Callable[[Stages], Awaitable[None]]
    ) -> None:
        async with AsyncExitStack() as stack:
            engine = context.start_engine()
            self._waiting = engine.waiting
            self._meters = engine.meters
            self._metadata_calls = engine.metadata_calls
            stack.push_async_callback(self._close_engine, engine)
            if context.trace:
                engine.trace_to(context.trace)
            stages = Stages(context, engine, queue, self._stopped, self.reading)
            self._queue = stages.output
            self._room = stages.room
            self._spare_samples = stages.spare_samples
            stack.push_async_callback(self._close_stages, stages)
            self._set_up.set()
            self._started.wait()
            if not self._stopped.is_set():
                producer = asyncio.ensure_future(produce(stages))
                # The protocol of collective reads ends before the producer only if it fails.
                rounds = [stages.rounds.protocol] if stages.rounds else []
                await asyncio.wait((producer, self._closing, *rounds), return_when=asyncio.FIRST_COMPLETED)
                producer.cancel()
                await asyncio.wait((producer,))
                ended = [task for task in (producer, *rounds) if task.done() and not task.cancelled()]
                failure = next(filter(None, (task.exception() for task in ended)), None)
                self._end(failure)
                if failure:
                    settle(self._aborting)

    async def _close_stages(self, stages: Stages) -> None:
        self._stopped.set()
        self.reading.core_wait_seconds = pipeline_core_wait_seconds()
        await stages.close(self._aborting)

    async def _close_engine(self, engine: Engine) -> None:
        await engine.close()
        reading = self.reading
        for meter in engine.meters:
            reading.bytes_read += meter.bytes_read
            reading.opens.merge(meter.opens)
            reading.reads.merge(meter.reads)
        reading.queue_peak_bytes = self._room.peak_bytes
        reading.metadata_calls = engine.metadata_calls()
        reading.hints = engine.hints
        reading.queue_full_seconds = self._room.full_seconds
        reading.retries = engine.retries

    @property
    def failure(self) -> BaseException | None:
        """What has ended the reading, though queued batches may still hide it from `take`."""
        return self._queue.failure

    @property
    def batches_kept(self) -> int:
        lost = max(0, self.reading.skipped.count - self._spare_samples)
        return -(-(self.samples - lost) // self._batch_size)

    def probe(self) -> Iterator[Call]:
        """For the watchdog: the calls under way. It raises any `failure`."""
        if self.failure:
            raise self.failure
        return self.stalls()

    def stalls(self) -> Iterator[Call]:
        """Yield the calls under way."""
        return calls_under_way(self.delivery.index.paths, self._waiting())

    def progress(self) -> ReadProgress:
        """Any thread may call this."""
        ready = self._cutter.batches_left + self._queue.ready_batches
        meters = list(self._meters)
        bytes_read = sum(meter.bytes_read for meter in meters)
        return ReadProgress(bytes_read, max((meter.moved_at_ns for meter in meters), default=0) / 1e9, ready)

    def requests_so_far(self) -> Totals:
        return Totals.of(self._meters, metadata_calls=self._metadata_calls())

    def cut_short(self, samples_taken: int) -> None:
        ahead = self.progress().ready_batches * self._batch_size + self._samples_read_ahead()
        self.reading.useful_share = samples_taken / max(1, min(samples_taken + ahead, self.samples))

    def start(self) -> None:
        if not self._started.is_set():
            self._started.set()

    def take(self, check: Callable[[], None] = lambda: None) -> Batch | None:
        """Return the next batch, or None after the last. A long wait calls `check` now and then."""
        return self._cutter.take(check)

    async def ready(self, check: Callable[[], None]) -> None:
        """Wait, without blocking the caller's event loop, until `take` would not block."""
        if not self._cutter.batches_left:
            await self._queue.ready(check)

    def close(self, *, abort: bool = False) -> None:
        """Stop reading, and wait until every thread has ended and every file is closed.

        A rank that reads for others first serves them to their end, unless it is to `abort`.
        """
        self._queue.end()
        self._stopped.set()
        settle_from_thread(self._closing)
        if abort:
            settle_from_thread(self._aborting)
        self._started.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        if (rest := self._cutter.drop_rest()) is not None:
            self._untaken_bytes = int(rest[:, LENGTH::WIDTH].sum())
        self.reading.sample_bytes = self._cutter.sample_bytes - self._untaken_bytes
        self.reading.queued_seconds = self._cutter.queued_seconds
        self._queue.clear()
        self._room.clear()
