"""One epoch's batches, from an event loop that has its own thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

from dlio._native.buffers import Pool
from dlio._native.columns import LENGTH, table
from dlio.dataset.order import Share
from dlio.errors import DlioError
from dlio.formats.base import Index
from dlio.metrics.tally import Reading
from dlio.pipeline.batch import Batch, Samples
from dlio.pipeline.queue import BoundedQueue
from dlio.pipeline.sizing import Sizing
from dlio.pipeline.stages import Delivery, Stages
from dlio.storage import open_engine
from dlio.storage.engine import Engine
from dlio.workload import Workload

_NOTHING = Delivery(Samples(table(0), {}), 0, 0)


class Epoch:
    """Its threads exist from the start, read nothing until `start`, and end with the last read or at `close`."""

    def __init__(
        self,
        index: Index,
        workload: Workload,
        share: Share,
        sizing: Sizing,
        pool: Pool,
        produce: Callable[[Stages], Awaitable[None]],
    ) -> None:
        self._index, self._batch = index, workload.reader.batch_size
        self.steps = -(-share.size // self._batch)
        self.all_steps = -(-int(share.sizes.max()) // self._batch)  # of the rank that has the most
        self.samples_dropped = index.samples - int(share.sizes.sum())  # by all ranks
        self.reading = Reading()  # complete once it is closed
        self._queue = BoundedQueue[Delivery](
            sizing.queue_bytes, sizing.queue_batches, in_turn=not workload.train.overlap
        )
        self._current, self._position = _NOTHING, 0
        self._go, self._stopped, ready = threading.Event(), threading.Event(), threading.Event()
        self._engine: Engine | None = None
        self._producer: asyncio.Future[None] | None = None

        async def main() -> None:
            engine = self._engine = open_engine(index.paths, workload)
            stages = None
            try:
                stages = Stages(index, workload, share, sizing, engine, pool, self._queue, self._stopped)
                self._producer = asyncio.ensure_future(produce(stages))
                ready.set()
                self._go.wait()
                if self._stopped.is_set():
                    self._producer.cancel()
                await self._producer
            finally:
                await self._wind_down(engine, stages)

        self._thread = threading.Thread(target=self._run, args=(main, ready), name="dlio-loop", daemon=True)
        self._thread.start()
        ready.wait()

    def _run(self, main: Callable[[], Awaitable[None]], ready: threading.Event) -> None:
        loop, failure = asyncio.new_event_loop(), None
        # The first failure is reported. Jobs that failed after it, or because of it, have nothing to add.
        loop.set_exception_handler(lambda _loop, _context: None)
        try:
            loop.run_until_complete(main())
        except asyncio.CancelledError:
            pass
        except BaseException as error:
            failure = error
            while isinstance(failure, BaseExceptionGroup):
                failure = failure.exceptions[0]
            if isinstance(failure, MemoryError):
                failure = DlioError(f"out of memory ({failure}). Lower reader.batch_size or reader.queue_bytes.")
        finally:
            loop.close()
            self._queue.end(failure)
            ready.set()

    async def _wind_down(self, engine: Engine, stages: Stages | None) -> None:
        self._stopped.set()
        engine.stop()
        if stages:
            await stages.fetcher.close()
        await engine.close()
        reading = self.reading
        for meter in engine.meters:
            reading.bytes_read += meter.bytes_read
            reading.opens += meter.opens
            reading.reads.merge(meter.reads)
        reading.queue_peak_bytes = self._queue.peak_bytes
        if stages:
            reading.decode_seconds = stages.fetcher.decode_seconds
            reading.preprocess_seconds = stages.preprocess_seconds

    def start(self) -> None:
        self._go.set()

    def take(self, check: Callable[[], None] = lambda: None) -> Batch | None:
        """Return the next batch, or None after the last. A long wait calls `check` now and then."""
        if self._current is _NOTHING:
            delivery = self._queue.get(check)
            if delivery is None:
                return None
            self._current, self._position = delivery, 0
            self.reading.sample_bytes += int(delivery.samples.table[:, LENGTH].sum())
        (rows, buffers), held_bytes, held_batches = self._current
        start = self._position
        self._position = stop = start + self._batch
        if stop >= len(rows):
            self._current = _NOTHING
            self._queue.release(held_bytes, held_batches)
        return Batch(rows[start:stop], buffers, self._index)

    async def ready(self) -> None:
        """Wait, without blocking the caller's event loop, until `take` would not block."""
        if self._current is _NOTHING:
            await self._queue.ready()

    def close(self) -> None:
        """Stop reading, and wait until every thread has ended and every file is closed."""
        self._queue.end()
        self._stopped.set()
        if self._engine:
            self._engine.stop()
        if self._producer:
            with suppress(RuntimeError):  # the loop has ended
                self._producer.get_loop().call_soon_threadsafe(self._producer.cancel)
        self._go.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self.reading.sample_bytes -= int(self._current.samples.table[self._position :, LENGTH].sum())
        self._current, self._producer = _NOTHING, None
        self._queue.clear()
