"""Anyone's loader as a source of batches for the loop, with the counts that only `dlio.stress` takes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Integral, Real
from time import perf_counter, process_time, thread_time
from typing import Any

from dlio.errors import UsageError
from dlio.library.batch_counting import count_bytes, count_samples
from dlio.library.batch_sizes import stated_batch_sizes
from dlio.library.result import Result
from dlio.meters.cache_residency import CacheResidency
from dlio.meters.process_tree import ProcessTree
from dlio.meters.stats import PipelineStats, RankStats
from dlio.pipeline.source import ForeignSource
from dlio.results.stress import BatchCounts, stress_result
from dlio.results.verdict.evidence import LoaderCpu

_END = object()


class ExhaustedError(Exception):
    """The loader has no more batches. Unlike dlio's own sources, it does not say beforehand how many it has."""


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def check_arguments(step_seconds: float, steps: int | None, samples_in: Callable[[Any], int] | None) -> None:
    if not _is(step_seconds, Real) or not 0 <= step_seconds < 1e9:
        raise UsageError(f"step_seconds must be a number of seconds, 0 or more, and not {step_seconds!r}.")
    if steps is not None and (not _is(steps, Integral) or steps < 1):
        raise UsageError(f"steps must be 1 or more, or None for all of the loader's batches, and not {steps!r}.")
    if samples_in is not None and not callable(samples_in):
        raise UsageError(f"samples_in must be a function from a batch to its count, and not {samples_in!r}.")


class StressedLoader(ForeignSource):
    """The loop takes this object for a batch of one sample. The real batch is counted during the step."""

    _count = 1

    def __init__(self, loader: Any, steps: int | None, samples_in: Callable[[Any], int] | None) -> None:
        self.steps = min(int(steps or sys.maxsize), sys.maxsize)
        self.batches = self.steps
        self.samples = self.steps
        self.samples_dropped = 0
        self.reading = PipelineStats(CacheResidency())
        self.prefetched = []
        self.length: int | None = None  # that the loader states
        with suppress(TypeError, NotImplementedError):
            self.length = len(loader)
        self.iterator: Iterator[Any] | None = None
        self.batch: object = None  # the latest
        self.stats = RankStats()
        self.processes = ProcessTree()
        self._loader = loader
        self._samples_in = samples_in
        self._batch_sizes = stated_batch_sizes(loader)
        self._counts = BatchCounts()
        self._arrivals = 0
        self._noted_stall_seconds = 0.0
        self._in_stalls_seconds = 0.0
        self._process_in_stalls_seconds = 0.0
        self._in_steps_seconds = 0.0
        self.note_cpu()

    def note_cpu(self) -> None:
        """Begin to count the CPU time of the next wait."""
        self._thread_seconds = thread_time()
        self._process_seconds = process_time()

    def start(self) -> None:
        self.note_cpu()

    def take(self, check: Callable[[], None] = lambda: None) -> "StressedLoader | None":
        if self._arrivals == self.steps:
            return None
        if self.iterator is None:
            self.iterator = iter(self._loader)
        self.batch = self.next_of(self.iterator, _END)
        if self.batch is _END:
            raise self.exhausted()
        return self

    def exhausted(self) -> ExhaustedError:
        """Note that the loader has ended, and return what ends the loop."""
        self._counts.last_stall_seconds = perf_counter() - self.stats.epochs[0].began
        return ExhaustedError()

    def arrived(self, batch: object) -> float:
        """Count a batch that has just arrived, and return when that was."""
        now = perf_counter()
        counts = self._counts
        thread_seconds = thread_time()
        self._in_stalls_seconds += thread_seconds - self._thread_seconds
        self._process_in_stalls_seconds += process_time() - self._process_seconds
        self._thread_seconds = thread_seconds
        self._note_last_stall()
        self._arrivals += 1
        self.processes.note_own_memory(now)
        if counts.samples is not None:
            count = self._tally(batch)
            counts.samples = None if count is None else counts.samples + count
        if counts.sample_bytes is not None:
            size = count_bytes(batch)
            counts.sample_bytes = None if size is None else counts.sample_bytes + size
        return now

    def _note_last_stall(self) -> None:
        """Add the wait that the loop counted for its latest step to the histogram, unless that was the first step."""
        epoch = self.stats.epochs[0]
        if epoch.step_seconds.count > 1:
            self._counts.later_stalls.add(epoch.stall_seconds - self._noted_stall_seconds)
        self._noted_stall_seconds = epoch.stall_seconds

    def _tally(self, batch: object) -> int | None:
        if self._samples_in is None:
            return count_samples(batch, next(self._batch_sizes))
        if not _is(count := self._samples_in(batch), Integral) or count < 0:
            raise UsageError(f"samples_in must return a count of samples, and returned {count!r}.")
        return int(count)

    def stepped(self, *, own_cpu: bool) -> None:
        """Note the end of a step. Its CPU time is not its `own_cpu` where the loader ran on the same thread."""
        before = self._thread_seconds
        self.note_cpu()
        if own_cpu:
            self._in_steps_seconds += self._thread_seconds - before

    def look_at_workers(self) -> None:
        """Call this after the last batch that the loader has stated, since asking for one more will end its workers."""
        self.processes.take_snapshot()
        self.note_cpu()

    def result(self) -> Result:
        """Call this while the loader's workers are still there."""
        if not self._arrivals:
            raise UsageError("the loader gave no batch. If it has been used up, make another.")
        self._note_last_stall()
        usage = self.processes.usage(self.stats.epochs[0].began, exhausted=self._arrivals < self.steps)
        cpu = LoaderCpu(usage, self._in_stalls_seconds, self._process_in_stalls_seconds, self._in_steps_seconds)
        return Result(stress_result(self.stats, self._counts, cpu))

    def close(self, *, abort: bool = False) -> None:
        """The loader is the caller's, and its workers are still to be looked at."""
