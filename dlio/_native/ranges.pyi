from typing import final

from dlio._native.columns import Ints

def samples_of(ids: Ints, count_each: int) -> Ints: ...
def even_pieces(samples: Ints, starts: Ints, strides: Ints) -> Ints: ...

@final
class RequestRules:
    block: int
    def __init__(
        self,
        counts: Ints,
        file_bytes: Ints | None,
        *,
        longest: int,
        widest_gap: int,
        block: int,
        threads: int,
        streams: bool,
    ) -> None: ...
    def to_requests(self, samples: Ints, pieces: Ints) -> tuple[Ints, int]: ...
    def to_jobs(self, pieces: Ints, requests: Ints, samples: int) -> list[list[int]]: ...
