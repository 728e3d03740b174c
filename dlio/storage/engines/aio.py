"""The aiofiles engine: one await for each open, seek and read, as a loader written on aiofiles makes them."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import aiofiles
from aiofiles.threadpool.binary import AsyncFileIO

from dlio._native.columns import Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.paths import Paths
from dlio.errors import DlioError, failed
from dlio.storage.engines.handles import HandleEngine, Handles
from dlio.storage.metered_file import most_open_files
from dlio.storage.options import ReadOptions
from dlio.threads import STUCK_SECONDS


def _close(entry: tuple[AsyncFileIO, int]) -> None:
    entry[0]._file.close()  # type: ignore[attr-defined]  # aiofiles has no close that does not wait


class AiofilesEngine(HandleEngine):
    """Reads with aiofiles, with `reader.read_threads` requests in flight."""

    def __init__(self, paths: Paths, options: ReadOptions, block: int) -> None:
        super().__init__(paths, options, block)
        self._transfer_size = options.transfer_size
        self._slots: asyncio.Queue[Meter] = asyncio.Queue()  # Each request in flight holds one of these meters.
        for _ in range(options.threads):
            self.meters.append(Meter())
            self._slots.put_nowait(self.meters[-1])
        self._tasks: set[asyncio.Task[None]] = set()
        self._handles = Handles[tuple[AsyncFileIO, int]](_close, most_open_files())  # each with its position

    def _calls_for_each_open(self) -> int:
        return super()._calls_for_each_open() + 1  # Python's own `open` makes an fstat.

    def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> asyncio.Future[None]:
        task = asyncio.create_task(self._read_awaiting(requests, buffer, then))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)  # A task that was cancelled during an open would lose the descriptor.

    async def _read_awaiting(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None) -> None:
        meter = await self._slots.get()
        try:
            for file, at, length, offset, _, once in requests.tolist():
                meter.begin(file)
                handle, position = self._handles.borrow(file) or await self._open(file, meter)
                try:
                    if position != offset:
                        await handle.seek(offset)
                    await self._fill(handle, file, offset, buffer[at : at + length], meter)
                except BaseException as error:
                    _close((handle, 0))
                    if isinstance(error, OSError):
                        raise failed("read", f"{self._paths[file]} at offset {offset}", error) from None
                    raise
                self._handles.give_back(file, (handle, offset + length), keep=not once)
            meter.end()
            if then:
                await self.run(then)
        finally:
            meter.end()
            self._slots.put_nowait(meter)

    async def _open(self, file: int, meter: Meter) -> tuple[AsyncFileIO, int]:
        if self._stopped.is_set():
            raise DlioError("reading was stopped")
        began = time.monotonic()
        opener = partial(self._open_checked, file)  # which runs on a reader thread, within the one await
        try:
            handle = await aiofiles.open(self._paths[file], "rb", buffering=0, opener=opener, executor=self._workers)
        except OSError as error:
            raise failed("open", self._paths[file], error) from None
        meter.count_open(file, began)
        return handle, 0

    async def _fill(self, handle: AsyncFileIO, file: int, offset: int, out: Bytes, meter: Meter) -> None:
        while len(out):
            if self._stopped.is_set():
                raise DlioError("reading was stopped")
            meter.begin(file)
            began = time.monotonic()
            got = await handle.readinto(out[: self._transfer_size].data) or 0
            if self._throttle.active:
                await self.run(partial(self._slow_down, began, got))  # the loop's own timers round up to 1 ms
            meter.count_read(file, began, offset, got)
            if not got:
                raise self._too_short(file, offset, len(out))
            out = out[got:]
            offset += got

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=STUCK_SECONDS)
        await super().close()
