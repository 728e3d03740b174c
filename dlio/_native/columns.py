"""The columns of the tables of samples, pieces and requests. tables.pxd says what each one means."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Bytes: TypeAlias = NDArray[np.uint8]

FILE = 0
AT = 1
LENGTH = 2
ID = 3
ROW = 4
IMAGE_WIDTH = 4
BUFFER = 5
OFFSET = 3
SAMPLE = 4
LEAD = 5
SKIPPED = 5
PIECE = 4
FLAGS = 5
WIDTH = 6
ONCE = 1
PADDED = 2


def table(rows: int) -> Ints:
    """Return a table of zeros."""
    return np.zeros((rows, WIDTH), np.int64)
