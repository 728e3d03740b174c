import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio._native.paths import Paths

REFUSED: int

def residency(paths: Paths, files: Ints) -> NDArray[np.float64]: ...
def evict(paths: Paths, files: Ints) -> NDArray[np.float64]: ...
def direct_alignment(fd: int) -> int | None: ...
