import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints

def derive(seed: int, *labels: str | int) -> int: ...
def normals(out: NDArray[np.float64], key: int, counters: Ints) -> None: ...
