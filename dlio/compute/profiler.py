"""A framework's own profiler, around a run's first real steps."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dlio.compute import Step
from dlio.compute.executor import Executor, Mark, explained
from dlio.compute.options import ExecutorOptions


class StepProfiler:
    """A step that is recorded between `start` and `close`, which are slow and belong off the clock.

    A framework holds its events in memory, so the loop closes this after so many `steps`.
    """

    def __init__(self, step: Step, executor: Executor, options: ExecutorOptions, folder: Path, steps: int) -> None:
        self._step = step
        self._executor = executor
        self._options = options
        self._folder = folder / options.framework
        self.steps = steps
        self._stack = ExitStack()
        self._count = 0
        self._mark: Mark | None = None

    def start(self) -> None:
        with explained(self._options, "profiling"):
            self._mark = self._stack.enter_context(self._executor.profiled(str(self._folder)))

    def __call__(self, batches: Sequence[Any]) -> float:
        if not self._mark:
            return self._step(batches)
        self._count += 1
        with self._mark(self._count):
            return self._step(batches)

    def close(self) -> None:
        self._mark = None
        with explained(self._options, "profiling"):
            self._stack.close()
