from typing import Any, final

from dlio._native.columns import Bytes, Ints
from dlio._native.histogram import Histogram
from dlio._native.meter import Meter
from dlio._native.paths import Paths

def op_names() -> list[str]: ...

@final
class Stage:
    began_ns: int
    def __init__(self, script: Any, paths: Paths, folder: int, speed: float, key: int) -> None: ...
    def begin(self) -> int: ...
    def stop(self) -> None: ...
    def lanes_progress(self) -> Ints: ...
    def note_progress(self, lanes: Ints, progress: Ints) -> None: ...
    def close(self) -> None: ...

@final
class Lane:
    meter: Meter
    writes: Histogram
    syncs: Histogram
    metadata: Histogram
    behind: Histogram
    done: int
    bytes_written: int
    late_ns: int
    ended_ns: int
    waited_ns: int
    evicting_ns: int
    behind_ns: int
    event: int
    differed: int
    first_differed: int
    first_outcome: int
    skipped: int
    error: int
    def __init__(self, stage: Stage, events: Ints, buffer: Bytes) -> None: ...
    def run(self) -> None: ...
