"""The step: what an accelerator would do with a batch."""

from collections.abc import Callable, Sequence
from typing import Protocol

from dlio.compute.emulated import emulated_step
from dlio.pipeline.batch import Batch
from dlio.workload.loader_settings import LoaderSettings


class Step(Protocol):
    def __call__(self, batches: Sequence[Batch], /) -> float:
        """Take one step, with a batch for each accelerator that has one, and return the seconds that it computed."""


def make_step(settings: LoaderSettings, rank: int, check: Callable[[], None]) -> Step:
    """Return the workload's emulated step. A long one calls `check` now and then, which may raise."""
    return emulated_step(settings, rank, check)
