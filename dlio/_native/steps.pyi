from collections.abc import Callable
from typing import Any

from dlio._native.histogram import Histogram
from dlio._native.spans import Track

class StepLoop:
    samples: int
    empty_steps: int
    step_seconds: Histogram
    seconds: float
    compute_seconds: float
    late_seconds: float
    stall_seconds: float
    sync_seconds: float
    au_seconds: float
    au_compute_seconds: float
    first_stall_seconds: float
    longest_stall_seconds: float
    arrived_seconds: float
    began: float
    stopped: bool
    def __init__(self) -> None: ...
    def add_counts(self, other: StepLoop) -> None: ...
    def count_step(self, compute: float, stall: float, seconds: float, samples: int = 1) -> None: ...
    def count_only(self, first: int, end: int) -> None: ...
    def run(
        self,
        epoch: Any,
        accelerators: int,
        step: Callable[[list[Any]], float],
        check: Callable[[], None],
        sync: Callable[[float], float] | None,
        reduces: bool,
        clock: Callable[[], float],
        trace: Track | None,
        most: int,
        seconds: float,
    ) -> int: ...
