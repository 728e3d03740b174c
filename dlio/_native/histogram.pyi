from typing import final

@final
class Histogram:
    count: int
    total_ns: int
    least_ns: int
    most_ns: int
    def add(self, seconds: float) -> None: ...
    def merge(self, other: Histogram) -> None: ...
    def quantile(self, share: float) -> float: ...
