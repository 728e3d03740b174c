from collections.abc import Callable, Iterator
from typing import Any, final

from dlio._native.columns import Bytes, Ints
from dlio._native.rows import Rows
from dlio.errors import DlioError

@final
class Span:
    def keep(self, found: list[Rows] | DlioError) -> None: ...

@final
class GroupWindow:
    held_bytes: int
    samples: int
    jobs: list[Any]
    def finish(self) -> tuple[Ints, dict[int, Bytes], int]: ...

@final
class SpanPlanner:
    def __init__(
        self,
        index: object,
        make_job: Callable[..., object],
        on_damage: Callable[[Ints, DlioError], None] | None,
        serials: Iterator[int],
        *,
        jobs_a_window: int,
        lazy: bool,
    ) -> None: ...
    def plan(self, runs: list[list[int]], progressions: list[tuple[int, int, int, int, int]]) -> GroupWindow: ...
