import ssl

from dlio._native.columns import Bytes

HAS_C_FUNCTIONS: bool

class TlsReader:
    def __init__(self, sock: ssl.SSLSocket) -> None: ...
    def read_into(self, out: Bytes, stall_seconds: float) -> int: ...
