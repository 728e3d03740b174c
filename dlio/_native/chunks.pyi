from collections.abc import Callable, Sequence

from dlio._native.columns import Bytes, Ints

FILTERS: tuple[int, ...]

class ChunkGrid:
    sample_bytes: int
    def __init__(
        self,
        sample: Sequence[int],
        chunk: Sequence[int],
        item_bytes: int,
        filters: Sequence[int],
        undo: Callable[[memoryview, int, memoryview], bool] | None = None,
        fill: bytes = ...,
    ) -> None: ...

def assemble(
    raw: Bytes, pieces: Ints, samples: Ints, out: Bytes, grids: list[ChunkGrid], grid_numbers: Ints
) -> None: ...
