"""The step: what an accelerator would do with a batch."""

from collections.abc import Callable, Sequence
from typing import Protocol

from dlio.compute.emulated import emulated_step
from dlio.compute.real import Model, RealStep
from dlio.pipeline.batch import Batch
from dlio.workload import Workload


class Step(Protocol):
    def __call__(self, batches: Sequence[Batch], /) -> float:
        """Take one step, with a batch for each accelerator that has one, and return the seconds that it took."""


def make_step(workload: Workload, rank: int, check: Callable[[], None], model: Model | None) -> Step:
    """Return the workload's step. A long emulated one calls `check` now and then, which may raise."""
    return RealStep(model, workload) if model else emulated_step(workload, rank, check)
