from collections.abc import Sequence
from typing import final

@final
class OpenPattern:
    def __init__(
        self,
        files: int,
        opens_per_file: float,
        header_reads: Sequence[int],
        leading_reads: Sequence[int],
        *,
        keeps_open: bool,
        streams: bool,
    ) -> None: ...
    def close(self) -> None: ...
