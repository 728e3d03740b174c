"""Threads for work that releases the GIL."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from dlio.errors import DlioError
from dlio.futures import settle_from_thread

T = TypeVar("T")

STUCK_SECONDS = 1.5  # a thread that has been told to stop, and has not after this, is left behind
_TICK_SECONDS = 0.05


def _start(started: list[threading.Thread], serve: Callable[[], None], name: str, count: int) -> None:
    for number in range(count):
        thread = threading.Thread(target=serve, name=f"{name}-{number}", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            raise DlioError(
                f"this process cannot start {count} more threads. Ask for fewer, or raise its limits."
            ) from None
        started.append(thread)


def _join(threads: list[threading.Thread]) -> bool:
    deadline = time.monotonic() + STUCK_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


class Workers(Executor):
    """A pool of threads that an event loop hands work to, first in, first out.

    A ThreadPoolExecutor does the same through two futures and several locks, and a thread of its that is stuck in a
    read keeps the process from ending. benchmarks/test_kernels.py times both.
    """

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], Callable[[Any], None]] | None] = SimpleQueue()
        self._closing = False
        self._threads: list[threading.Thread] = []
        try:
            _start(self._threads, self._serve, name, count)
        except DlioError:
            self.close()
            raise

    def run(self, work: Callable[[], object], future: asyncio.Future[None] | None = None) -> asyncio.Future[None]:
        """Do `work` on one of the threads, and then complete `future`, or a new one."""
        future = future or asyncio.get_running_loop().create_future()
        self._jobs.put((work, partial(settle_from_thread, future)))
        return future

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        """The same, for libraries that want an executor."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put(
            (
                lambda: future.set_result(function(*arguments, **options)),
                lambda failure: future.set_exception(failure) if failure else None,
            )
        )
        return future

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, done = job
            failure = None
            try:
                if not self._closing:
                    work()
            except BaseException as error:
                failure = error
            del job, work  # an idle thread must not keep the job's buffer out of the pool
            done(failure)

    def close(self) -> bool:
        """Drop the work that has not begun, and wait for the rest. Return False if a thread is stuck."""
        self._closing = True
        for _ in self._threads:
            self._jobs.put(None)
        return _join(self._threads)


def in_threads(
    work: Callable[[T], None],
    items: Iterable[T],
    threads: int,
    tick: Callable[[], None],
    abort: Callable[[], None],
) -> None:
    """Do `work` for each item, while this thread calls `tick` now and then.

    The first exception from either is raised once the threads have ended, which `abort` should hasten.
    """
    pending = iter(items)
    lock = threading.Lock()
    failures: list[BaseException] = []

    def serve() -> None:
        try:
            while not failures:
                with lock:
                    item = next(pending, None)
                if item is None:
                    return
                work(item)
        except BaseException as error:
            failures.append(error)
            abort()

    pool: list[threading.Thread] = []
    try:
        _start(pool, serve, "dlio-work", threads)
        for thread in pool:
            while thread.is_alive() and not failures:
                thread.join(_TICK_SECONDS)
                tick()
    except BaseException as error:
        failures.insert(0, error)
        abort()
    if failures:
        _join(pool)
        raise failures[0]
