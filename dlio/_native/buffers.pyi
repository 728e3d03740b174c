from typing import final

from dlio._native.columns import Bytes, Ints

@final
class Pool:
    def take(self, size: int, alignment: int = 0) -> Bytes: ...
    def close(self) -> None: ...

def gather(buffers: dict[int, Bytes], samples: Ints, out: Bytes, alignment: int) -> None: ...
