"""A step that only takes time."""

import random
from collections.abc import Callable, Sequence

from dlio._native.clock import Waiter
from dlio._native.seeded import derive
from dlio.pipeline.batch import Batch
from dlio.workload import Workload


class EmulatedStep:
    """Sleeps or spins without the GIL, so the readers run beside it."""

    def __init__(self, workload: Workload, rank: int, check: Callable[[], None]) -> None:
        train = workload.train
        self._mean = train.computation_time
        self._stdev = train.computation_time_stdev if self._mean else 0
        self._random = random.Random(derive(train.seed, "steps", rank))
        self._wait, self._check = Waiter(train.compute == "busy").wait, check

    def take(self, batches: Sequence[Batch], /) -> float:
        return self._wait(self._random.gauss(self._mean, self._stdev) if self._stdev else self._mean, self._check)
