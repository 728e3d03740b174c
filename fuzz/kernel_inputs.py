"""Arguments for the kernels under test, shared by the fuzz targets."""

import numpy as np

from dlio._native.columns import LENGTH, Bytes, Ints, table


def whole(length: int) -> Ints:
    rows = table(1)
    rows[0, LENGTH] = length
    return rows


def exact(data: bytes) -> Bytes:
    """A copy with no byte to spare, so that the sanitizer sees any read past its end."""
    return np.frombuffer(data, np.uint8).copy()
