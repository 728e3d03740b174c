"""Keeps several inferences in flight, for a runtime that has no queue of its own."""

from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from dlio.threads import start_thread


class RequestThreads:
    """Threads that each run one inference at a time."""

    def __init__(self, count: int, infer: Callable[[Any], None]) -> None:
        self._jobs: SimpleQueue[tuple[Any, Callable[[float], None]] | None] = SimpleQueue()
        self._ended: SimpleQueue[Exception | None] = SimpleQueue()
        self._in_flight = 0
        self._threads = [start_thread("request", partial(self._serve, infer)) for _ in range(count)]

    def _serve(self, infer: Callable[[Any], None]) -> None:
        while job := self._jobs.get():
            staged, done = job
            failure = None
            try:
                start = perf_counter()
                infer(staged)
                done(perf_counter() - start)
            except Exception as error:
                failure = error
            del job, staged  # Or an idle thread would keep the batch's buffer from the next request.
            self._ended.put(failure)

    def _wait_until(self, in_flight: int) -> None:
        while self._in_flight > in_flight:
            error = self._ended.get()
            self._in_flight -= 1
            if error:
                raise error

    def submit(self, staged: Any, done: Callable[[float], None]) -> None:
        self._wait_until(len(self._threads) - 1)
        self._in_flight += 1
        self._jobs.put((staged, done))

    def drain(self) -> None:
        self._wait_until(0)

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
