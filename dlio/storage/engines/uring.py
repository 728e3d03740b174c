"""The io_uring engine: one thread keeps `reader.read_threads` requests in flight, and others decode what it read."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dlio._native.columns import Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths, Paths
from dlio._native.reads import Reader
from dlio._native.ring import Ring
from dlio._native.throttle import Throttle
from dlio.errors import DlioError, UsageError
from dlio.futures import settle
from dlio.resources import usable_cores
from dlio.storage.engines.pread import Engine
from dlio.storage.options import ReadOptions
from dlio.threads import STUCK_SECONDS, start_thread

if TYPE_CHECKING:
    from dlio.meters.trace import Trace


class _Job(NamedTuple):
    """The arguments of one call of `read`, and its future."""

    requests: Ints
    buffer: Bytes
    then: Callable[[], None] | None
    future: asyncio.Future[None]


def _open_ring(reader: Reader, meter: Meter, depth: int) -> Ring:
    try:
        return Ring(reader, meter, depth)
    except OSError as error:
        raise UsageError(
            f"storage.engine=io_uring is not available here at a depth of {depth} ({error.strerror}). It needs Linux "
            "5.6, and sysctl kernel.io_uring_disabled or a container's seccomp profile may forbid it. Use pread."
        ) from None


class UringEngine(Engine):
    """Submits reads to a ring, and hands what they bring to the threads."""

    hidden_calls = "io_uring's reads"

    @staticmethod
    def check(options: ReadOptions) -> None:
        _open_ring(Reader(ListedPaths([]), 0, Throttle(0, 0), 0), Meter(), options.threads).close()

    @staticmethod
    def threads_for(options: ReadOptions) -> int:
        """The threads only decode, so more than the cores would not help, unless they also sleep for preprocessing."""
        return options.threads if options.threads_sleep else min(options.threads, usable_cores())

    def __init__(self, paths: Paths, options: ReadOptions, block: int) -> None:
        super().__init__(paths, options, block)
        self.meters.append(Meter())
        self._loop = asyncio.get_running_loop()
        self._depth = options.threads
        self._waiting: deque[_Job] = deque()  # for room in the ring
        self._submitted: dict[int, _Job] = {}
        self._failure: DlioError | None = None
        try:
            self._ring = _open_ring(self._reader, self.meters[0], self._depth)
            self._thread = start_thread("ring", self._serve)
        except BaseException:
            self._workers.close()
            raise
        self._loop.add_reader(self._ring.ready_fd, self._collect)

    def trace_to(self, trace: "Trace") -> None:
        super().trace_to(trace)
        for slot in range(1, self._depth):  # the ring's one meter uses the tracks that follow its own
            trace.track(f"request-{slot}")

    def _serve(self) -> None:
        try:
            self._ring.serve()
        except OSError as error:
            self._failure = DlioError(f"io_uring failed: {error.strerror}. Try storage.engine=pread.")
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._submit)

    def read(self, requests: Ints, buffer: Bytes, then: Callable[[], None] | None = None) -> asyncio.Future[None]:
        future: asyncio.Future[None] = self._loop.create_future()
        self._waiting.append(_Job(requests, buffer, then, future))
        self._submit()
        return future

    def _submit(self) -> None:
        if self._failure:
            for job in (*self._submitted.values(), *self._waiting):
                settle(job.future, self._failure)
            return
        while self._waiting and self._ring.has_room():
            job = self._waiting.popleft()
            self._submitted[self._ring.submit(job.requests, job.buffer)] = job

    def _collect(self) -> None:
        for ticket, failure in self._ring.collect():
            job = self._submitted.pop(ticket)
            if job.then and not failure:
                self._workers.run(job.then, job.future)
            else:
                settle(job.future, failure)
        self._submit()

    def waiting(self) -> list[tuple[int, float]]:
        return [*super().waiting(), self._ring.waiting()]

    async def close(self) -> None:
        self._loop.remove_reader(self._ring.ready_fd)
        self._ring.finish()
        self._thread.join(STUCK_SECONDS)
        if self._thread.is_alive():  # it keeps the ring, and so the buffers and the files, until its calls return
            self._workers.close()
            return
        self._ring.close()
        self._submitted.clear()
        self._waiting.clear()
        await super().close()
