"""A step that only takes time."""

import random
from collections.abc import Callable, Sequence

from dlio._native.clock import Waiter
from dlio._native.seeded import derive
from dlio.pipeline.batch import Batch
from dlio.workload import Workload


def emulated_step(workload: Workload, rank: int, check: Callable[[], None]) -> Callable[[Sequence[Batch]], float]:
    """Return a step that sleeps or spins without the GIL, so the readers run beside it."""
    train = workload.train
    mean, stdev = train.computation_time, train.computation_time_stdev
    waiter, gauss = Waiter(train.compute == "busy", mean, check), random.Random(derive(train.seed, "steps", rank)).gauss
    return (lambda _: waiter.wait(gauss(mean, stdev))) if mean and stdev else waiter.step
