from typing import final

from dlio._native.paths import Paths

@final
class Spans:
    shift_ns: int
    closed: bool
    def __init__(self, rank: int, ranks: int) -> None: ...
    def thread_id(self, track: int) -> int: ...
    def take(self, out: bytearray) -> int: ...

@final
class Track:
    def __init__(self, spans: Spans, number: int, paths: Paths | None = None) -> None: ...
    def span(
        self,
        name: str,
        began: float,
        ended: float,
        paths: Paths | None = None,
        file: int = 0,
        offset: int = 0,
        size: int = -1,
    ) -> None: ...
