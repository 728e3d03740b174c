"""Finds the rows of a trace that repeat an earlier one's thread, file or place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints


def previous_alike(*keys: NDArray[Any]) -> Ints:
    """Return for each row the last one before it with the same keys, or -1."""
    order = np.lexsort(keys)
    is_alike = np.logical_and.reduce([key[order[1:]] == key[order[:-1]] for key in keys])
    previous = np.full(len(order), -1)
    previous[order[1:][is_alike]] = order[:-1][is_alike]
    return previous
