from collections.abc import Callable
from typing import final

from dlio._native.columns import Bytes, Ints

@final
class Rows:
    data: Bytes  # It may be a `DeferredRows`, which has a length, slices and the buffer protocol.
    count: int
    size: int

def interleaved(
    count: int, columns: list[tuple[Bytes, int | Ints]], size: int, alignment: int, take: Callable[[int], Bytes]
) -> Rows | None: ...
def copy_ranges(groups: list[tuple[Rows, int, int]], ranges: Ints, out: Bytes) -> bool: ...
