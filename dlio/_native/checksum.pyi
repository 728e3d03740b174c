import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints

BEST_LEVEL: int

def crc32c(data: bytes | Bytes, value: int = ..., level: int = ...) -> int: ...
def crc32(data: bytes | Bytes, value: int = ..., level: int = ...) -> int: ...
def crc32_term(value: int, bytes_after: int) -> int: ...
def crc32_of_zeros(value: int, count: int) -> int: ...
def member_terms(
    raw: Bytes,
    samples: Ints,
    pieces: Ints,
    counts: Ints,
    zip_header_bytes: Ints,
    stated: Ints,
    terms: NDArray[np.uint32],
) -> None: ...
