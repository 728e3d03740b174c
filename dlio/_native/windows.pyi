from typing import final

from dlio._native.buffers import Pool
from dlio._native.columns import Ints
from dlio._native.ranges import RequestRules

@final
class PlannedWindows:
    window_count: int
    def __init__(
        self,
        rules: RequestRules,
        samples: Ints,
        pieces: Ints,
        bounds: Ints,
        places: Ints | None,
        ended: Ints,
        *,
        pool: Pool,
        job_pool: Pool,
        copies: bool,
        resized_bytes: int,
        batch_size: int,
        most_batches: int,
        overhead_bytes: int,
        first_serial: int,
    ) -> None: ...
