from dlio._native.columns import Bytes

HAS_C_FUNCTIONS: bool

def decompress(data: Bytes, out: Bytes, through_python: bool = False) -> int: ...
