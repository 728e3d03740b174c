from typing import final

from dlio._native.columns import Bytes, Ints
from dlio._native.rows import Rows

@final
class ViewTable:
    sample_bytes: int
    buffers: dict[int, Bytes]
    def __init__(
        self,
        runs: list[list[int]],
        progressions: list[tuple[int, int, int, int, int]],
        parts: list[list[tuple[Rows, int, int, int, int]]],
    ) -> None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, places: slice) -> Ints: ...
