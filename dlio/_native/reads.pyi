from typing import final

from dlio._native.columns import Bytes, Ints
from dlio._native.histogram import Histogram
from dlio._native.paths import Paths

@final
class Meter:
    bytes_read: int
    opens: int
    reads: Histogram
    def __init__(self) -> None: ...

@final
class Throttle:
    active: bool
    def __init__(self, latency: float, bandwidth: float) -> None: ...
    def due(self, began: float, took: float, length: int) -> float: ...

class Reader:
    def __init__(self, paths: Paths, transfer_size: int, throttle: Throttle, most_open: int) -> None: ...
    def read(self, requests: Ints, buffer: Bytes, meter: Meter) -> None: ...
    def close(self, files: Ints | None = None) -> None: ...
    def stop(self) -> None: ...
