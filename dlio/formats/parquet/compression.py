"""Decompresses the pages that the kernel does not, which are those of every codec but Snappy. No GIL is held."""

import threading
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.formats.parquet.footer import CODECS
from dlio.formats.tables.leaves import arrow

_ARROW_NAMES = {CODECS["brotli"]: "brotli", CODECS["lz4"]: "lz4_raw"}
_local = threading.local()


def _expand_zstd(data: Bytes, out: Bytes) -> bool:
    import zstandard

    if not hasattr(_local, "zstd"):
        _local.zstd = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    try:
        reader = _local.zstd.stream_reader(data, read_size=len(data) + 1, read_across_frames=True)
        return bool(reader.readinto(out) == len(out) and not reader.read(1))
    except zstandard.ZstdError:
        return False


def _expand_gzip(data: Any, out: Bytes) -> bool:
    """A page may have several members of gzip, and some writers use the header of zlib."""
    from isal import igzip_lib

    from dlio.formats.codecs import INFLATE_ERROR

    filled = 0
    while len(data):
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP if data[0] == 0x1F else igzip_lib.DECOMP_ZLIB)
        try:
            part = inflater.decompress(data, len(out) - filled + 1)
        except INFLATE_ERROR:
            return False
        if not inflater.eof or len(part) > len(out) - filled:
            return False
        out[filled : filled + len(part)] = np.frombuffer(part, np.uint8)
        filled += len(part)
        data = inflater.unused_data
    return filled == len(out)


def expand(codec: int, data: Bytes, out: Bytes) -> bool:
    """Fill `out` with a page's `data`, and return whether that decompresses to just so many bytes."""
    if codec == CODECS["zstd"]:
        return _expand_zstd(data, out)
    if codec == CODECS["gzip"]:
        return _expand_gzip(data, out)
    pa = arrow()
    try:
        found = pa.Codec(_ARROW_NAMES[codec]).decompress(data, len(out))
    except (pa.ArrowException, OSError):
        return False
    if found.size == len(out):
        out[:] = np.frombuffer(found, np.uint8)
    return bool(found.size == len(out))
