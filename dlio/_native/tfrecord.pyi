from dlio._native.columns import Bytes, Ints
from dlio._native.content import Content
from dlio._native.reads import Follower, Meter, Reader

WHOLE_RECORD: int
BYTES: int
FLOATS: int
INTEGERS: int
FRAME_BYTES: int

def record_bytes(sizes: Ints) -> Ints: ...

class Packer:
    def __init__(self, content: Content, first: int, sizes: Ints) -> None: ...
    def pack(self, buffer: Bytes) -> int: ...

def compare(
    content: Content, raw: Bytes, pieces: Ints, samples: Ints, sizes: Ints
) -> tuple[int, int, int, int] | None: ...
def hop(reader: Reader, meter: Meter, file: int, offset: int, size: int, least: int) -> Ints: ...
def scan(data: bytes | Bytes, offset: int) -> Ints: ...
def features(payload: bytes | Bytes) -> dict[str, int]: ...

class Parser(Follower):
    def __init__(
        self, raw: Bytes, pieces: Ints, samples: Ints, out: Bytes, key: bytes, kind: int, verify: bool
    ) -> None: ...
