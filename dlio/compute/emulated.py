"""A step that only takes time."""

from collections.abc import Callable, Sequence
from itertools import count

from dlio._native.clock import Waiter
from dlio._native.prng import derive
from dlio.pipeline.batch import Batch
from dlio.workload.loader_settings import LoaderSettings
from dlio.workload.times import TimeDistribution

_DRAWN_AT_ONCE = 4096


def emulated_step(settings: LoaderSettings, rank: int, check: Callable[[], None]) -> Callable[[Sequence[Batch]], float]:
    """Return a step that sleeps or spins without the GIL, so the readers run beside it."""
    timing = TimeDistribution.of(settings, "train.computation_time")
    waiter = Waiter(settings.train.compute == "busy", timing.mean, check)
    if not timing.varies:
        return waiter.step
    key = derive(settings.train.seed, "steps", settings.dataset.role, rank)
    timing.draw(key, 1)  # which loads NumPy's generators, off the clock
    times = (time for block in count() for time in timing.draw(derive(key, block), _DRAWN_AT_ONCE).tolist())

    def step(_batches: Sequence[Batch]) -> float:
        seconds: float = next(times)
        waiter.wait(seconds)
        return seconds

    return step
