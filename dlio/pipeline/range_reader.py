"""Reads byte ranges of a dataset's files, whatever their layout, and chooses the threads that decode them."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from dlio._native.columns import Bytes, Ints
from dlio.formats.base import GroupedIndex
from dlio.pipeline.decoding import decodes_apart
from dlio.pipeline.row_groups import GroupReader
from dlio.pipeline.stream_compressed import CompressedStreamReader
from dlio.storage.engines.pread import Engine
from dlio.threads import ThreadPool

if TYPE_CHECKING:
    from dlio.pipeline.epoch_context import EpochContext

_Run = Callable[[Callable[[], None]], asyncio.Future[None]]


class RangeReader:
    """Serves requests from the engine: directly, by row groups, through an inflater, or through a format's library.

    It lives for one epoch, on the event loop's thread.
    """

    def __init__(
        self, context: "EpochContext", engine: Engine, *, in_order: bool, first: "RangeReader | None" = None
    ) -> None:
        """The reader of a sample's further key takes its threads from that of the `first`."""
        index = context.index
        reader = context.settings.reader
        self._index = index
        self.engine = engine
        self._in_order = in_order
        self._of_other_keys: list[RangeReader] = []
        self._decodes_apart = decodes_apart(context, engine)
        threads = reader.computation_threads or 0
        if context.block and context.reads and not threads and engine.native_reader():
            # Nothing reads ahead of O_DIRECT, so a reader that decoded would leave the device with less to do.
            threads = engine.threads_at_once()
            self._decodes_apart = True
        self._decoders = ThreadPool(threads, "decode") if threads and not first else None
        self.run_decoding: _Run = first.run_decoding if first else (self._decoders or engine).run
        self.run = self.run_decoding if reader.computation_threads else engine.run  # It preprocesses.
        self.decode_seconds = 0.0
        self.decode_threads = threads or engine.threads
        self.decoders_read = not threads and bool(engine.native_reader())  # whether they may call `read_here`
        self._stream_compressed = CompressedStreamReader(index, self, reader.transfer_size, in_order=in_order)
        self._groups = GroupReader(index, context, self) if isinstance(index, GroupedIndex) else None
        self._tasks: set[asyncio.Task[None]] = set()

    def for_another_key(self, context: "EpochContext") -> "RangeReader":
        """Return a reader with the same engine and threads, which is closed with this one."""
        self._of_other_keys.append(RangeReader(context, self.engine, in_order=self._in_order, first=self))
        return self._of_other_keys[-1]

    def read(self, requests: Ints, buffer: Bytes, for_rank: int = 0) -> asyncio.Future[None]:
        """Fill `buffer`. An aggregator keeps a position in each compressed file for each `for_rank`."""
        if self._groups:
            return self.spawn(self._groups.read(requests, buffer))
        if self._index.stream_compressed:
            return self.spawn(self._stream_compressed.read(requests, buffer, for_rank))
        if self._index.by_library:
            return self.engine.run(partial(self._index.read_by_library, requests, buffer, self.engine.source))
        return self.engine.read(requests, buffer)

    def read_and_decode(self, requests: Ints, buffer: Bytes, decode: Callable[[], None]) -> asyncio.Future[None]:
        if self._groups:
            return self.spawn(self._groups.read(requests, buffer, decode))
        if self._index.stream_compressed:
            return self.spawn(self._stream_compressed.read(requests, buffer, 0, decode))
        if self._index.by_library:
            return self.decode_after(self.read(requests, buffer), decode)
        return self.read_stored(requests, buffer, decode)

    def read_stored(self, requests: Ints, buffer: Bytes, decode: Callable[[], None]) -> asyncio.Future[None]:
        """Read ranges of the files as they are stored, and then decode."""
        if self._decodes_apart:
            return self.decode_after(self.engine.read(requests, buffer), decode)
        return self.engine.read(requests, buffer, partial(self.timed, decode))  # The CPU's cache still has the bytes.

    def read_into_new(
        self, requests: Ints, take: Callable[[], Bytes], decode: Callable[[Bytes], None]
    ) -> asyncio.Future[None]:
        """Do as `read_stored`, but `take` the buffer as late as can be, so that it may be the last job's warm one."""
        if self._decodes_apart or not self.engine.native_reader():
            buffer = take()
            return self.read_stored(requests, buffer, partial(decode, buffer))

        def job() -> None:
            buffer = take()
            self.engine.read_here(requests, buffer)
            self.timed(partial(decode, buffer))

        return self.engine.run(job)

    def decode_after(self, arrival: asyncio.Future[Any], decode: Callable[[], None]) -> asyncio.Future[None]:
        async def job() -> None:
            await arrival
            await self.decode(decode)

        return self.spawn(job())

    def decode(self, work: Callable[[], None]) -> asyncio.Future[None]:
        return self.run_decoding(partial(self.timed, work))

    def timed(self, work: Callable[[], None]) -> None:
        """Do `work` on this thread, and count its time as decoding."""
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        self.decode_seconds += seconds
        if trace := self.engine.trace:
            trace.span("decode", start, start + seconds)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that `close` cancels."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def cancel(self) -> None:
        """End the work that is under way."""
        self.engine.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def close(self) -> None:
        await self.cancel()
        for other in self._of_other_keys:
            await other.close()
            self.decode_seconds += other.decode_seconds
        if self._decoders:
            self._decoders.close()
        if self._groups:
            self._groups.close()
        # Both refer back to this reader, and the cycle would keep the engine alive until a garbage collection.
        del self._stream_compressed
        del self._groups
