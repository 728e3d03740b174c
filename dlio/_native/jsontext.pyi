from enum import IntFlag

from dlio._native.columns import Bytes, Ints
from dlio._native.decoding import PieceDecoder
from dlio.errors import CorruptDataError

MOST_AXES: int

class Holds(IntFlag):
    NOTHING = 1
    STRING = 2
    NULL_VALUE = 4
    EMPTY_LIST = 8
    FRACTION = 16
    WIDE_INTEGER = 32
    OTHER = 64
    NUMBERS = 128

class Delivery(IntFlag):
    BYTES = 0
    INTEGERS = 1
    FLOATS = 2

def is_unfinished(line: bytes) -> bool: ...
def survey(text: Bytes, lines: Ints, key: bytes) -> tuple[Ints, Ints]: ...

class BadLineError(CorruptDataError): ...

class LineChecker(PieceDecoder):
    def decode(self, samples: Ints, pieces: Ints, raw: Bytes, out: Bytes) -> None: ...

class FieldReader(LineChecker):
    def __init__(self, key: bytes, delivery: Delivery, unit_bytes: int, scalars: bool) -> None: ...
