"""A framework's own profiler, around a run's first real steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dlio.compute import Step
from dlio.compute.executor import ExecutorOptions, explained
from dlio.extras import need

Mark = Callable[[int], AbstractContextManager[Any]]  # tells the profiler where the step of that number lies


@contextmanager
def _pytorch(folder: Path, options: ExecutorOptions) -> Iterator[Mark]:
    profiler = need("torch.profiler", "framework=pytorch")
    activities = [profiler.ProfilerActivity.CPU] + [profiler.ProfilerActivity.CUDA] * (options.device != "cpu")
    save = profiler.tensorboard_trace_handler(str(folder), f"rank{options.cluster.rank}")
    with profiler.profile(activities=activities, on_trace_ready=save, record_shapes=True, acc_events=True):
        yield lambda number: profiler.record_function(f"ProfilerStep#{number}")


@contextmanager
def _tensorflow(folder: Path, options: ExecutorOptions) -> Iterator[Mark]:
    profiler = need("tensorflow", "framework=tensorflow").profiler.experimental
    with profiler.Profile(str(folder / f"rank{options.cluster.rank}")):  # it names its file only by the host
        yield lambda number: profiler.Trace("train", step_num=number, _r=1)


PROFILERS = {"pytorch": _pytorch, "tensorflow": _tensorflow}


class StepProfiler:
    """A step that is recorded between `start` and `close`, which are slow and belong off the clock.

    A framework holds its events in memory, so the loop closes this after so many `steps`.
    """

    def __init__(self, step: Step, options: ExecutorOptions, folder: Path, steps: int) -> None:
        self._step = step
        self._options = options
        self._folder = folder / options.framework
        self.steps = steps
        self._stack = ExitStack()
        self._count = 0
        self._mark: Mark | None = None

    def start(self) -> None:
        with explained(self._options, "profiling"):
            self._mark = self._stack.enter_context(PROFILERS[self._options.framework](self._folder, self._options))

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
