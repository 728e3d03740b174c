from typing import final

from dlio._native.buffers import Pool
from dlio._native.columns import Ints
from dlio._native.group_spans import GroupWindow
from dlio._native.plans import Plan

@final
class PlannedGroups(Plan):
    def __init__(self, windows: list[GroupWindow], ended: Ints, pool: Pool, block: int, batch_size: int) -> None: ...
