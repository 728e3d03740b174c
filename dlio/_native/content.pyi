from typing import final

from dlio._native.columns import Bytes, Ints

@final
class Content:
    key: int
    def __init__(
        self,
        key: int,
        compress_ratio: float = 1,
        group: int = 1,
        distinct: int = 1,
        repeats: float = 1,
        least_grain: int = 512,
    ) -> None: ...
    def origins(self, samples: Ints) -> Ints: ...
    def period_of(self, size: int) -> int: ...
    def fill(self, out: Bytes, sample: int, offset: int, size: int) -> None: ...
    def compare(self, data: Bytes, samples: Ints) -> tuple[int, int, int, int] | None: ...
