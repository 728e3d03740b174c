"""Decompresses for the kernel the pages of gzip, and those of Zstandard where that package hides its C functions."""

import threading
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio.formats.parquet.footer import CODECS

_local = threading.local()  # Making a context of Zstandard takes longer than a small page does.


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
    return (_expand_zstd if codec == CODECS["zstd"] else _expand_gzip)(data, out)
