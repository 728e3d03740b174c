from collections.abc import Callable, Sequence

from dlio._native.columns import Bytes, Ints

FILTERS: tuple[int, ...]

class ChunkGrid:
    depth: int
    tiles: int
    tile_bytes: int
    sample_bytes: int
    filtered: bool
    def __init__(
        self, sample: Sequence[int], chunk: Sequence[int], item_bytes: int, filters: Sequence[int]
    ) -> None: ...

def assemble(
    raw: Bytes,
    pieces: Ints,
    samples: Ints,
    out: Bytes,
    grids: list[ChunkGrid],
    grid_numbers: Ints,
    inflate: Callable[[memoryview, int], bytes],
) -> None: ...
