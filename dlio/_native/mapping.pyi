from typing import final

from dlio._native.reads import Reader

@final
class MappedReader(Reader):
    sequential: bool
