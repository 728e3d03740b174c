from typing import Any

from dlio._native.histogram import Histogram

class Steps:
    samples: int
    empty_steps: int
    step_seconds: Histogram
    seconds: float
    compute_seconds: float
    stall_seconds: float
    sync_seconds: float
    later_seconds: float
    later_compute_seconds: float
    first_stall_seconds: float
    longest_stall_seconds: float
    def __init__(self) -> None: ...
    def add(
        self,
        batches: list[Any],
        seconds: float,
        began: float,
        arrived: float,
        stepped: float,
        ended: float,
        longest: float,
    ) -> None: ...
