"""Drives anyone's loader with the emulated step."""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from time import perf_counter
from typing import Any

from dlio._native.clock import Waiter
from dlio.errors import UsageError
from dlio.library.stopwatch import Stopwatch
from dlio.results.builder import Result

_END = object()
_HOP_SECONDS = 300e-6  # from the end of a thread's sleep until the event loop has heard of it, with room to spare


def stress(
    iterable: Iterable[Any] | AsyncIterable[Any],
    step_seconds: float = 0,
    steps: int | None = None,
    *,
    samples_in: Callable[[Any], int] | None = None,
) -> Result:
    """Take a step of `step_seconds` for each batch of a loader, `steps` times or to its end, and return the figures.

    `samples_in` counts the samples of a batch, where its shape does not tell. An async loader gets an event loop of
    its own; for one that belongs to yours, await `stress_async`. The loader's exceptions pass through.
    """
    if isinstance(iterable, AsyncIterable) and not isinstance(iterable, Iterable):
        return _in_own_loop(stress_async(iterable, step_seconds, steps, samples_in=samples_in))
    if isinstance(iterable, str | bytes) or not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise UsageError(f"expected a loader that `for` or `async for` can take, not {type(iterable).__name__}.")
    waiter = Waiter(False)
    with closing(Stopwatch(iterable, step_seconds, steps, samples_in)) as watch:
        batches = iter(iterable)
        try:
            while not watch.done and (batch := next(batches, _END)) is not _END:
                waiter.wait(watch.arrived(batch) - perf_counter())
                watch.stepped(shared=False)
            return watch.result()
        finally:
            if batches is not iterable and isinstance(batches, Generator):  # any other may be the caller's own
                batches.close()
            del batches  # a traceback would keep its workers


async def stress_async(
    iterable: AsyncIterable[Any],
    step_seconds: float = 0,
    steps: int | None = None,
    *,
    samples_in: Callable[[Any], int] | None = None,
) -> Result:
    """As `stress`, for an async loader, in the running event loop. The loop's other tasks run during each step."""
    if not isinstance(iterable, AsyncIterable):
        raise UsageError(
            f"expected a loader that `async for` can take, not {type(iterable).__name__}. Use dlio.stress."
        )
    loop = asyncio.get_running_loop()
    ended = threading.Event()
    with (
        ThreadPoolExecutor(1, "dlio-step") as timer,
        closing(Stopwatch(iterable, step_seconds, steps, samples_in)) as watch,
    ):
        batches = aiter(iterable)
        try:
            while not watch.done:
                try:
                    batch = await anext(batches)
                except StopAsyncIteration:
                    break
                until = watch.arrived(batch)
                # asyncio.sleep ends up to a millisecond late, so a thread sleeps, and the last stretch is polled.
                if (seconds := until - _HOP_SECONDS - perf_counter()) > 0:
                    await loop.run_in_executor(timer, ended.wait, seconds)
                while perf_counter() < until:  # noqa: ASYNC110
                    await asyncio.sleep(0)
                watch.stepped(shared=True)
                await asyncio.sleep(0)  # a loader that never waits must not keep a cancellation out
            return watch.result()
        finally:
            ended.set()
            if batches is not iterable and isinstance(batches, AsyncGenerator):
                await batches.aclose()
            del batches


def _in_own_loop(work: Coroutine[Any, Any, Result]) -> Result:
    """Run on another thread, since this one may have a running loop, as a notebook's has."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    async def outcome() -> Result:
        return await task

    def serve() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(outcome())

    with ThreadPoolExecutor(1, "dlio-stress") as thread:
        try:
            return thread.submit(serve).result()
        finally:  # Ctrl-C reaches only this thread
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(task.cancel)
