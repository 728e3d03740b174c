"""The aiofiles engine: one await for each open, seek and read, as a loader written on aiofiles makes them."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import aiofiles
from aiofiles.threadpool.binary import AsyncFileIO

from dlio._native.columns import Bytes, Ints
from dlio._native.paths import Paths
from dlio.errors import DlioError, damaged, failed
from dlio.storage.engine import Engine, most_open_files
from dlio.workload import Workload


class AiofilesEngine(Engine):
    def __init__(self, paths: Paths, workload: Workload) -> None:
        super().__init__(paths, workload)
        self._transfer_size = workload.reader.transfer_size
        self._threads = ThreadPoolExecutor(workload.reader.read_threads, "dlio-read")
        self._slots = asyncio.Semaphore(workload.reader.read_threads)
        self._stopped = threading.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        # A handle has one position, so each serves one request at a time.
        self._idle: dict[int, list[tuple[AsyncFileIO, int]]] = {}
        self._room = most_open_files()

    def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> asyncio.Future[None]:
        task = asyncio.create_task(self._read(requests, buffer, then))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)  # cancelled in the middle of an open, it would lose the descriptor

    async def _read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None) -> None:
        async with self._slots:
            for file, at, length, offset, _, once in requests.tolist():
                handle, position = await self._borrow(file)
                try:
                    if position != offset:
                        await handle.seek(offset)
                    await self._fill(handle, file, offset, buffer[at : at + length])
                except OSError as error:
                    raise failed("read", f"{self._paths[file]} at offset {offset}", error) from None
                finally:
                    if once or not self._room:
                        await handle.close()
                    else:
                        self._room -= 1
                        self._idle.setdefault(file, []).append((handle, offset + length))
            if then:
                await self.run(then)

    async def _borrow(self, file: int) -> tuple[AsyncFileIO, int]:
        if self._stopped.is_set():
            raise DlioError("reading was stopped")
        if self._idle.get(file):
            self._room += 1
            return self._idle[file].pop()
        try:
            handle = await aiofiles.open(self._paths[file], "rb", buffering=0, executor=self._threads)
        except OSError as error:
            raise failed("open", self._paths[file], error) from None
        self._meter().opens += 1
        return handle, 0

    async def _fill(self, handle: AsyncFileIO, file: int, offset: int, out: Bytes) -> None:
        meter = self._meter()
        while len(out) and not self._stopped.is_set():
            began = time.monotonic()
            got = await handle.readinto(out[: self._transfer_size].data) or 0
            if self._throttle.active:
                due = self._throttle.due(began, time.monotonic() - began, got)
                await self._sleep_until(due)
            meter.reads.add(time.monotonic() - began)
            meter.bytes_read += got
            if not got:
                raise damaged(self._paths[file], offset, f"the file ends {len(out)} or more bytes too soon")
            out, offset = out[got:], offset + got
        if len(out):
            raise DlioError("reading was stopped")

    def _sleep_until(self, due: float) -> asyncio.Future[None]:
        return self.run(lambda: self._stopped.wait(due - time.monotonic()))  # the loop's timers round up to 1 ms

    def run(self, work: Callable[[], object]) -> asyncio.Future[None]:
        def call() -> None:
            work()

        return asyncio.get_running_loop().run_in_executor(self._threads, call)

    def close_files(self, files: Ints) -> None:
        super().close_files(files)
        for file in files.tolist():
            self._close_idle(file)

    def _close_idle(self, file: int) -> None:
        for handle, _ in self._idle.pop(file, ()):
            handle._file.close()  # type: ignore[attr-defined]  # aiofiles has no close that does not wait
            self._room += 1

    def stop(self) -> None:
        super().stop()
        self._stopped.set()

    async def close(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._threads.shutdown(cancel_futures=True)
        for file in list(self._idle):
            self._close_idle(file)
        await super().close()
