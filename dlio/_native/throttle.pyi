from typing import final

@final
class Throttle:
    active: bool
    def __init__(self, latency: float, bandwidth: float) -> None: ...
    def due(self, began: float, took: float, length: int) -> float: ...
