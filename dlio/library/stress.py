"""Drives anyone's loader with the emulated step."""

import asyncio
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import closing, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

from dlio._native.clock import Waiter
from dlio.cluster import Cluster
from dlio.errors import UsageError
from dlio.library.result import Result
from dlio.library.stressed_loader import ExhaustedError, StressedLoader, check_arguments
from dlio.meters.progress import SILENT
from dlio.phases.pause import Pause
from dlio.phases.train.loop import EpochOptions, Loop
from dlio.threads import ThreadPool

_HOP_SECONDS = 300e-6  # from the end of a thread's sleep until the event loop has heard of it, with room to spare
_OPTIONS = EpochOptions(stretch_seconds=1e-6)  # The arrival of every batch is noted.


@contextmanager
def _stressing(
    iterable: Any, step_seconds: float, steps: int | None, samples_in: Callable[[Any], int] | None
) -> Iterator[tuple[StressedLoader, Loop]]:
    check_arguments(step_seconds, steps, samples_in)
    source = StressedLoader(iterable, steps, samples_in)
    with closing(source.processes):
        yield source, Loop(Cluster(), SILENT, source.stats.timeline, None)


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
    with _stressing(iterable, step_seconds, steps, samples_in) as (source, loop):
        seconds = float(step_seconds)

        def step(_batches: Sequence[StressedLoader]) -> float:
            waiter.wait(source.arrived(source.batch) + seconds - perf_counter())
            source.stepped(own_cpu=True)
            return seconds

        ends_early = source.length and source.length < source.steps
        pauses = [Pause(source.length or 0, "workers", source.look_at_workers)] if ends_early else []
        try:
            with suppress(ExhaustedError):
                loop.run(source, step, pauses, _OPTIONS, source.stats.epochs)
            return source.result()
        finally:
            # Any other iterator may be the caller's.
            if source.iterator is not iterable and isinstance(source.iterator, Generator):
                source.iterator.close()
            source.iterator = None  # A traceback would keep its workers alive.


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
    with _stressing(iterable, step_seconds, steps, samples_in) as (source, loop):
        batches = None
        try:
            with suppress(ExhaustedError), loop.epoch(source, _OPTIONS, source.stats.epochs):
                batches = aiter(iterable)
                await _take_steps(source, batches, float(step_seconds))
            return source.result()
        finally:
            if batches is not iterable and isinstance(batches, AsyncGenerator):
                await batches.aclose()
            del batches  # A traceback would keep its workers alive.


async def _take_steps(source: StressedLoader, batches: AsyncIterator[Any], step_seconds: float) -> None:
    """The native loop cannot await a batch, and a hop to its thread would count as a stall. Only the waits are here."""
    stats = source.stats.epochs[0]
    ended = threading.Event()
    with ThreadPool(1, "step") as timer:
        try:
            while stats.step_seconds.count < source.steps:
                source.asked_at = perf_counter()
                try:
                    batch = await anext(batches)
                except StopAsyncIteration:
                    raise source.exhausted() from None
                finally:
                    source.asked_at = 0.0
                arrived = source.arrived(batch)
                until = arrived + step_seconds
                # asyncio.sleep ends up to a millisecond late, so a thread sleeps, and the last stretch is polled.
                if (seconds := until - _HOP_SECONDS - perf_counter()) > 0:
                    await timer.run(partial(ended.wait, seconds))
                while perf_counter() < until:  # noqa: ASYNC110
                    await asyncio.sleep(0)
                # The loader runs on this thread during the step. If it holds the thread for longer, that is a stall.
                end = until if step_seconds else perf_counter()
                source.stepped(own_cpu=not step_seconds)
                stats.count_step(step_seconds, arrived - stats.began, end - stats.began)
                stats.note_arrival()
                if stats.step_seconds.count == source.length != source.steps:
                    source.look_at_workers()
                    stats.began = perf_counter()
                await asyncio.sleep(0)  # A loader that never waits must not keep a cancellation out.
        finally:
            ended.set()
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

    with ThreadPool(1, "stress") as thread:
        try:
            return thread.submit(serve).result()
        finally:  # Ctrl-C reaches only this thread.
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(task.cancel)
