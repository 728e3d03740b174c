from typing import Any

from numpy.typing import NDArray

from dlio._native.columns import Ints

def covering(file: int, first_group: int, offsets: Ints, sizes: Ints, widest_gap: int = 0) -> Ints: ...
def places_of(requests: Ints, offsets: Ints, sizes: Ints) -> Ints: ...
def chunk_table(
    requests: Ints,
    first: int,
    end: int,
    offsets: NDArray[Any],
    sizes: NDArray[Any],
    codecs: NDArray[Any],
    value_counts: NDArray[Any],
) -> bytes: ...
