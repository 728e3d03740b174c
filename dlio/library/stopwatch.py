"""The clock and the counts of one call to `dlio.stress`, the same for sync and async loaders."""

import math
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral, Real
from time import perf_counter, process_time, thread_time
from typing import Any

from dlio.errors import UsageError
from dlio.library.batch_size import count_bytes, count_samples
from dlio.meters.process_tree import ProcessTree
from dlio.results.builder import Result
from dlio.results.stress import Drive, stress_document


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


class Stopwatch:
    """It runs from when it is made. Each batch has `arrived`, and is then `stepped`."""

    def __init__(
        self, loader: Any, step_seconds: float, steps: int | None, samples_in: Callable[[Any], int] | None
    ) -> None:
        if not _is(step_seconds, Real) or not 0 <= step_seconds < 1e9:
            raise UsageError(f"step_seconds must be a number of seconds, 0 or more, and not {step_seconds!r}.")
        if steps is not None and (not _is(steps, Integral) or steps < 1):
            raise UsageError(f"steps must be 1 or more, or None for all of the loader's batches, and not {steps!r}.")
        if samples_in is not None and not callable(samples_in):
            raise UsageError(f"samples_in must be a function from a batch to its count, and not {samples_in!r}.")
        self.step_seconds = float(step_seconds)
        self._most = steps or math.inf
        self._samples_in = samples_in
        self._length = None
        with suppress(TypeError, NotImplementedError):
            self._length = len(loader)
        self._drive = Drive()
        self._process_tree = ProcessTree()
        self._cpu = thread_time()
        self._began = perf_counter()
        self._arrived = self._began
        self._process = process_time()

    @property
    def done(self) -> bool:
        return self._drive.steps.count >= self._most

    def arrived(self, batch: object) -> float:
        """Return when the step is to end. The batch is counted within the step, where that costs the loader nothing."""
        self._arrived = perf_counter()
        drive = self._drive
        drive.stall_cpu_seconds += (cpu := thread_time()) - self._cpu
        self._cpu = cpu
        drive.stall_process_seconds += process_time() - self._process
        self._process_tree.glance(self._arrived)
        if drive.samples is not None:
            count = self._count(batch)
            drive.samples = None if count is None else drive.samples + count
        if drive.sample_bytes is not None:
            size = count_bytes(batch)
            drive.sample_bytes = None if size is None else drive.sample_bytes + size
        return self._arrived + self.step_seconds

    def _count(self, batch: object) -> int | None:
        if self._samples_in is None:
            return count_samples(batch)
        if not _is(count := self._samples_in(batch), Integral) or count < 0:
            raise UsageError(f"samples_in must return a count of samples, and returned {count!r}.")
        return int(count)

    def stepped(self, *, shared: bool) -> None:
        """On a `shared` thread the loader runs during the step, and if it holds the thread longer, that is a stall."""
        now = perf_counter()
        cpu = thread_time()
        drive = self._drive
        if shared and self.step_seconds:
            now = self._arrived + self.step_seconds
        else:
            drive.step_cpu_seconds += cpu - self._cpu
        drive.add_step(self._arrived - self._began, self.step_seconds, now - self._began)
        self._began = now
        self._cpu = cpu
        self._process = process_time()
        if drive.steps.count == self._length and not self.done:  # asking for one more will end its workers
            self._process_tree.look()
            self._cpu = thread_time()
            self._began = perf_counter()

    def result(self) -> Result:
        """Call this while the loader's workers are still there."""
        self._drive.last_stall_seconds = 0 if self.done else perf_counter() - self._began
        if not self._drive.steps.count:
            raise UsageError("the loader gave no batch. If it has been used up, make another.")
        return Result(stress_document(self._drive, self._process_tree.usage(self._began, exhausted=not self.done)))

    def close(self) -> None:
        self._process_tree.close()
