from collections.abc import Callable
from typing import final

from dlio._native.columns import Bytes, Ints
from dlio._native.rows import Rows

@final
class Pages:
    def __init__(self, raw: Bytes, leaves: Ints, chunks: Ints | bytes, first_rows: Ints) -> None: ...
    understood: bool
    claimed_bytes: int
    def rows(
        self,
        size: int,
        alignment: int,
        take: Callable[[int], Bytes],
        expand: Callable[[int, Bytes, Bytes], bool],
        *,
        verify: bool,
        take_later: Callable[[int], Bytes] | None = None,
    ) -> Rows | None: ...
