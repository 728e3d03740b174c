from typing import final

from dlio._native.columns import Bytes, Ints
from dlio._native.reads import InlineDecoder, Meter, Reader

@final
class MappedReader(Reader):
    def read(self, requests: Ints, buffer: Bytes, meter: Meter, decoder: InlineDecoder | None = None) -> None: ...
