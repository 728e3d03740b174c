"""The columns of the tables of samples, pieces and requests. tables.pxd says what each one means."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Bytes: TypeAlias = NDArray[np.uint8]

FILE, AT, LENGTH = 0, 1, 2
ID, ROW, BUFFER = 3, 4, 5
OFFSET, SAMPLE, LEAD = 3, 4, 5
SKIPPED = 5
PIECE, FLAGS = 4, 5
WIDTH = 6
ONCE, PADDED = 1, 2


def table(rows: int) -> Ints:
    """Return a table of zeros."""
    return np.zeros((rows, WIDTH), np.int64)
