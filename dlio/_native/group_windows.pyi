from collections.abc import Callable, Sequence
from typing import TypeAlias, final

from dlio._native.buffers import Pool
from dlio._native.columns import Bytes, Ints
from dlio._native.plans import Plan

_Job: TypeAlias = tuple[Ints, int, Callable[[Bytes], None]]
_Finish: TypeAlias = Callable[[], tuple[Ints, dict[int, Bytes], int]]

@final
class PlannedGroups(Plan):
    def __init__(
        self, windows: Sequence[tuple[int, int, Sequence[_Job], _Finish]], ended: Ints, pool: Pool, block: int
    ) -> None: ...
