from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Bytes, Ints

@final
class Ordering:
    peak_written_bytes: int
    def __init__(
        self,
        events: Any,
        lane: NDArray[np.int32],
        process: NDArray[np.int32],
        parent_process: NDArray[np.int32],
        parent: NDArray[np.int32],
        is_changed: Bytes,
        move_bounds: Ints,
        moves: Ints,
    ) -> None: ...
    def links(self) -> tuple[NDArray[np.int32], Ints, Ints, Bytes]: ...
    def handle_table(self) -> Ints: ...
    def arrival_table(self) -> Ints: ...
    def initial_files(self, largest_bytes: Ints) -> tuple[NDArray[np.bool_], Ints, NDArray[np.bool_]]: ...
