from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes

ROW_BYTES: int
LONGEST_NAME_ROWS: int
FILE: np.dtype[Any]

@final
class RowTally:
    names: list[bytes | None]
    programs: set[int]
    renames: list[tuple[int, int]]
    events: int
    has_batches: bool
    def __init__(self) -> None: ...
    def columns(self) -> NDArray[Any]: ...
    def survey(self, data: Bytes, count: int) -> tuple[int, set[int], int, int | None]: ...
    def fill(self, data: Bytes, shift_ns: int, threads: dict[int, int], events: Any) -> int: ...
