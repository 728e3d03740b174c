"""The one way to run work on threads: a `ThreadPool` for jobs, and `start_thread` for a loop that has its own."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Executor, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dlio.errors import DlioError
from dlio.futures import settle_from_thread

T = TypeVar("T")

STUCK_SECONDS = 1.5  # A thread that has been told to stop, and has not stopped after this, is left behind.
TICK_SECONDS = 0.05  # A thread that waits for others looks up so often, to show progress and to notice a failure.

# A job is its work, and what to call afterwards with the work's exception or None.
_Job = tuple[Callable[[], object], Callable[[BaseException | None], None]]


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread. It is a daemon, so that one which is stuck in a read cannot keep the process from ending."""
    thread = threading.Thread(target=target, name=f"dlio-{name}", daemon=True)
    thread.start()
    return thread


class ThreadPool(Executor):
    """Threads that take jobs first in, first out. They are for work that releases the GIL.

    The standard ThreadPoolExecutor hands each job to an event loop through two futures and several locks, and waits at
    exit for a thread that is stuck in a read. benchmarks/test_kernels.py times both.
    """

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._closing = False
        self._name = name
        self._threads: list[threading.Thread] = []
        self.grow(count)

    def grow(self, count: int) -> None:
        """Start so many more threads. A failure closes the pool."""
        try:
            for _ in range(count):
                self._threads.append(start_thread(f"{self._name}-{len(self._threads)}", self._serve))
        except RuntimeError:
            self.close()
            raise DlioError(
                f"this process cannot start {count} more threads. Ask for fewer, or raise its limits."
            ) from None
        except BaseException:  # An interrupt must not leave the first threads waiting for jobs.
            self.close()
            raise

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, done = job
            failure = None
            try:
                if not self._closing:
                    work()
            except BaseException as error:
                failure = error
            del job, work  # An idle thread must not keep the job's buffer out of the buffer pool.
            done(failure)

    def run(self, work: Callable[[], object], future: asyncio.Future[None] | None = None) -> asyncio.Future[None]:
        """Do `work` for an event loop, and then complete `future`, or a new one."""
        future = future or asyncio.get_running_loop().create_future()
        self._jobs.put((work, partial(settle_from_thread, future)))
        return future

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        """Do work for a caller that has no event loop, or for a library that wants an executor."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def done(failure: BaseException | None) -> None:
            if not future.done():  # The work raised, or was dropped when the pool closed.
                future.set_exception(failure or CancelledError())

        self._jobs.put((lambda: future.set_result(function(*arguments, **options)), done))
        if self._closing:  # The job may lie behind the threads' order to end, and its caller would wait for ever.
            raise CancelledError
        return future

    def for_each(
        self,
        work: Callable[[T], object],
        items: Iterable[T],
        tick: Callable[[], None],
        abort: Callable[[], None] = lambda: None,
    ) -> None:
        """Do `work` for each item, while the calling thread calls `tick` now and then.

        The first exception from either is raised at once. `abort` is called before, to cut the other items short.
        """
        pending = iter(items)
        lock = threading.Lock()
        stopped = threading.Event()
        outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

        def take_items() -> None:
            while not stopped.is_set():
                with lock:
                    try:
                        item = next(pending)
                    except StopIteration:
                        return
                work(item)

        def done(failure: BaseException | None) -> None:
            outcomes.put(failure)
            if failure is not None:  # The calling thread may be busy in `tick`, and would stop the others late.
                stopped.set()

        running = len(self._threads)
        try:
            for _ in range(running):
                self._jobs.put((take_items, done))
            while running:
                failure = None
                with suppress(Empty):
                    failure = outcomes.get(timeout=TICK_SECONDS)
                    running -= 1
                if failure is not None:
                    raise failure
                tick()
        except BaseException:
            stopped.set()
            abort()
            raise

    def close(self) -> bool:
        """Drop the jobs that have not begun, and wait for the rest. Return False if a thread is stuck."""
        self._closing = True
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + STUCK_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The end of a `with` block calls this."""
        self.close()
