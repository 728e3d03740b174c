from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

from dlio._native.columns import Bytes, Ints

class BatchRows:
    _count: int
    _buffers: dict[int, Bytes]
    _delivery: Any
    def __init__(self, table: Ints, buffers: dict[int, Bytes], delivery: Any) -> None: ...
    def __len__(self) -> int: ...
    @property
    def _table(self) -> Ints: ...

_B = TypeVar("_B", bound=BatchRows)

@final
class BatchCutter(Generic[_B]):
    prefetched: list[_B]
    sample_bytes: int
    queued_seconds: float
    def __init__(
        self,
        get: Callable[[Callable[[], None]], tuple[tuple[Ints, dict[int, Bytes], int, int, int], float] | None],
        release: Callable[[int, int], None],
        kind: type[_B],
        delivery: Any,
        batch_size: int,
    ) -> None: ...
    def take(self, check: Callable[[], None]) -> _B | None: ...
    @property
    def batches_left(self) -> int: ...
    def drop_rest(self) -> Ints | None: ...
