from typing import final

from dlio._native.columns import Bytes

@final
class Pool:
    def take(self, size: int, alignment: int = 0) -> Bytes: ...
    def close(self, *, leave_spare: bool = False) -> None: ...

def free_idle_tables(*, leave_spare: bool = False) -> None: ...
