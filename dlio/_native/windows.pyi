from collections.abc import Callable
from typing import final

from dlio._native.buffers import Pool
from dlio._native.columns import Bytes, Ints
from dlio._native.plans import Plan
from dlio._native.ranges import RequestRules

@final
class PlannedWindows(Plan):
    def __init__(
        self,
        rules: RequestRules,
        samples: Ints,
        pieces: Ints,
        bounds: Ints,
        places: Ints | None,
        ended: Ints,
        *,
        decode: Callable[[Ints, Ints, Bytes, Bytes, Ints | range], None],
        pool: Pool,
        job_pool: Pool,
        copies: bool,
        resized_bytes: int,
        batch_size: int,
        most_batches: int,
        overhead_bytes: int,
        first_serial: int,
    ) -> None: ...
