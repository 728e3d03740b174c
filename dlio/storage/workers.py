"""Threads for work that releases the GIL."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.1


class Workers:
    """A pool of threads that an event loop hands work to, first in, first out.

    `loop.run_in_executor` does the same through two futures and several locks. benchmarks/test_kernels.py times both.
    """

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], object], asyncio.Future[None]] | None] = SimpleQueue()
        self._closing = False
        self._threads = [threading.Thread(target=self._serve, name=f"{name}-{i}", daemon=True) for i in range(count)]
        for thread in self._threads:
            thread.start()

    def run(self, work: Callable[[], object]) -> asyncio.Future[None]:
        """Do `work` on one of the threads."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, future))
        return future

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, future = job
            failure = None
            try:
                if not self._closing:
                    work()
            except BaseException as error:
                failure = error
            del job, work  # an idle thread must not keep the job's buffer out of the pool
            future.get_loop().call_soon_threadsafe(_settle, future, failure)

    def close(self) -> None:
        """Drop the work that has not begun, and wait for the rest."""
        self._closing = True
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()


def _settle(future: asyncio.Future[None], failure: BaseException | None) -> None:
    if future.cancelled():
        return
    if failure:
        future.set_exception(failure)
    else:
        future.set_result(None)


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
    pending, lock = iter(items), threading.Lock()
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

    pool = [threading.Thread(target=serve, name=f"dlio-work-{i}", daemon=True) for i in range(threads)]
    for thread in pool:
        thread.start()
    try:
        for thread in pool:
            while thread.is_alive():
                thread.join(_TICK_SECONDS)
                tick()
    except BaseException as error:
        failures.insert(0, error)
        abort()
        for thread in pool:
            thread.join()
    if failures:
        raise failures[0]
