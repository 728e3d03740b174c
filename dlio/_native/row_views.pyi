from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio._native.rows import Rows

def find_runs(ids: Ints, most_open: int) -> tuple[list[list[int]], NDArray[np.int32]]: ...
def point_at_rows(ids: Ints, numbers: NDArray[np.int32], runs: list[list[tuple[Rows, int, int, int, int]]]) -> Ints: ...

class ViewTable:
    sample_bytes: int
    def __init__(
        self, ids: Ints, numbers: NDArray[np.int32], runs: list[list[Any]], id_runs: list[list[int]]
    ) -> None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> Ints: ...
