"""Decompresses the buffers of a batch."""

from collections.abc import Callable
from typing import Any

from dlio._native.columns import Bytes
from dlio.formats.arrow.messages import CODECS
from dlio.formats.tables.leaves import arrow

PREFIX_BYTES = 8  # A compressed buffer begins with its size when decompressed, or -1 if it was left as it is.


def stated_size(prefix: bytes) -> int:
    size = int.from_bytes(prefix, "little", signed=True)
    if len(prefix) < PREFIX_BYTES or size < -1:
        raise ValueError("a compressed buffer has no valid size")
    return size


def decompressed(data: Bytes | bytes, codec: int, check_size: Callable[[int], None]) -> Any:
    """Return a buffer of pyarrow's. `check_size` may refuse its size, before that is allocated."""
    pa = arrow()
    buffer = pa.py_buffer(data)
    if not codec or not buffer.size:
        return buffer
    size = stated_size(buffer[:PREFIX_BYTES].to_pybytes())
    if size <= 0:
        return buffer[PREFIX_BYTES:] if size else buffer[:0]
    check_size(size)
    if CODECS[codec] == "zstd":
        return pa.Codec("zstd").decompress(buffer[PREFIX_BYTES:], size)
    # LZ4's `decompress` would not tell of a short output, and leave the rest of it uninitialised.
    out = pa.allocate_buffer(size)
    stream = pa.CompressedInputStream(buffer[PREFIX_BYTES:], CODECS[codec])
    if stream.readinto(out) != size or stream.read(1):
        raise ValueError("a compressed buffer does not have its stated size")
    return out
