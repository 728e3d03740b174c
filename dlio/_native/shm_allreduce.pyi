from typing import Any, final

SLOT_BYTES: int

@final
class ShmAllreduce:
    votes: int
    failed: float
    figure: float
    def __init__(self, memory: Any, rank: int, size: int) -> None: ...
    def cast(self, failed: float, figure: float) -> None: ...
    def count(self, seconds: float) -> bool: ...
