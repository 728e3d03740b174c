from collections.abc import Callable
from typing import final

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints

@final
class Rows:
    @property
    def data(self) -> Bytes:
        """It may be a `DeferredRows`, which has a length, slices and the buffer protocol."""
    @property
    def count(self) -> int: ...
    @property
    def size(self) -> int: ...

def interleaved(
    count: int, columns: list[tuple[Bytes, int | Ints]], size: int, alignment: int, take: Callable[[int], Bytes]
) -> Rows | None: ...
def copy_ranges(groups: list[tuple[Rows, int, int]], ranges: Ints, out: Bytes) -> bool: ...
def find_runs(ids: Ints, most_open: int) -> tuple[list[list[int]], NDArray[np.int32]]: ...
def point_at_rows(ids: Ints, numbers: NDArray[np.int32], runs: list[list[tuple[Rows, int, int, int, int]]]) -> Ints: ...
