from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints

class DeltaEncoder:
    data: bytearray
    skeletons: list[tuple[Any, int]]
    kinds: array[int]
    starts: array[int]
    def add(self, value: object, traits: Hashable) -> None: ...
    def finish(self) -> Bytes: ...

class DeltaDecoder:
    firsts: list[Any]
    def __init__(
        self, data: Bytes, skeletons: Sequence[tuple[Any, int]], kinds: NDArray[np.int32], starts: Ints
    ) -> None: ...
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> Any: ...
    def column(self, name: str, missing: int) -> Ints: ...
