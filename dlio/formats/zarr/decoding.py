"""Decodes one chunk. Only known codecs are run, so nothing is unpickled, and none may expand without bound."""

import bz2
import functools
import json
import lzma
import math
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import zstandard
from isal import igzip_lib
from numpy.typing import NDArray

from dlio._native.checksum import crc32c
from dlio._native.columns import Bytes
from dlio.errors import CorruptDataError
from dlio.extras import need
from dlio.formats.codecs import INFLATE_ERROR
from dlio.formats.zarr.metadata import Encoding, UnsupportedError

COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma")
_FILTERS = ("delta", "shuffle", "fixedscaleoffset", "quantize", "astype", "packbits")
_CHECKSUMS = ("crc32", "adler32", "fletcher32", "jenkins_lookup3")
_TYPE_OPTIONS = ("dtype", "astype", "encode_dtype", "decode_dtype")
_MOST_CODECS = 16
_LZMA_MEMORY_BYTES = 256 << 20  # A header may ask for 4 GiB, and the highest preset needs 65 MiB.
_WIDEST_NUMBER_BYTES = 16  # A filter may store its values in a wider type than the array's.
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # with the decoded size and the stored one
_FAILURES = (ValueError, TypeError, RuntimeError, OSError, struct.error, lzma.LZMAError, zstandard.ZstdError)

_Step = Callable[[Bytes], Any]
_of_this_thread = threading.local()


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it claims {size} bytes")


def _zstd(limit: int, data: Bytes) -> bytes:
    if not hasattr(_of_this_thread, "zstd"):
        _of_this_thread.zstd = zstandard.ZstdDecompressor()
    _check_size(zstandard.frame_content_size(data.data), limit)
    decoded: bytes = _of_this_thread.zstd.decompress(data, max_output_size=limit)
    return decoded


def _stream(make: Callable[[], Any], limit: int, data: Bytes) -> bytes:
    decompressor = make()
    decoded: bytes = decompressor.decompress(data, limit)
    if not decompressor.eof:
        raise ValueError("its compressed data does not end where it should")
    return decoded


def _blosc(codec: Any, limit: int, data: Bytes) -> Any:
    size, stored = _BLOSC_HEADER.unpack_from(data.data)
    if stored != len(data):  # The library would read as far as the header says.
        raise ValueError(f"it has {len(data)} bytes, and its header says {stored}")
    _check_size(size, limit)
    return codec.decode(data)


def _lz4(codec: Any, limit: int, data: Bytes) -> Any:
    _check_size(struct.unpack_from("<I", data.data)[0], limit)
    return codec.decode(data)


def _crc32c(data: Bytes, *, first: bool, verify: bool) -> Bytes:
    stated, body = (data[:4], data[4:]) if first else (data[-4:], data[:-4])
    if verify and crc32c(body).to_bytes(4, "little") != stated.tobytes():
        raise ValueError("it fails its CRC-32C checksum")
    return body


def _filter(codec: Any, limit: int, data: Bytes) -> Any:
    if len(data) <= 4 and codec.codec_id in _CHECKSUMS:
        raise ValueError("it is too short for its checksum")
    decoded = codec.decode(data)
    _check_size(memoryview(decoded).nbytes, limit)
    return decoded


def _step(config: dict[str, Any], limit: int, *, verify: bool) -> _Step:
    name = config["id"]
    streams: dict[str, Callable[[], Any]] = {
        "gzip": partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP),
        "zlib": partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB),
        "bz2": bz2.BZ2Decompressor,
        "lzma": partial(lzma.LZMADecompressor, memlimit=_LZMA_MEMORY_BYTES),
    }
    if name == "zstd":
        return partial(_zstd, limit)
    if name == "lzma" and config.get("format") == lzma.FORMAT_RAW:
        return partial(_stream, partial(lzma.LZMADecompressor, lzma.FORMAT_RAW, filters=config["filters"]), limit)
    if name in streams:
        return partial(_stream, streams[name], limit)
    if name == "crc32c":
        return partial(_crc32c, first=config.get("location") == "start", verify=verify)
    if name == "bitround":  # It only zeroes bits as it encodes.
        return lambda data: data
    if name not in (*COMPRESSORS, *_FILTERS, *_CHECKSUMS):
        raise UnsupportedError(f"an array with the codec {name}")
    for option in _TYPE_OPTIONS:
        if config.get(option) and np.dtype(config[option]).kind not in "biufc":
            raise UnsupportedError(f"an array with the codec {name} for values of {config[option]}")
    numcodecs = need("numcodecs", f"Zarr's codec {name}")
    if name in ("blosc", "lz4"):  # Their data says all that decoding needs.
        return partial(_blosc if name == "blosc" else _lz4, numcodecs.get_codec({"id": name}), limit)
    return partial(_filter, numcodecs.get_codec(config), limit)


class ChunkDecoder:
    """Turns a chunk's stored bytes into its values. Many threads may use one at once."""

    def __init__(self, encoding: Encoding, *, verify: bool) -> None:
        if len(encoding.codecs) > _MOST_CODECS:
            raise UnsupportedError(f"an array with more than {_MOST_CODECS} codecs")
        self._bytes = encoding.chunk_bytes
        self._dtype = encoding.dtype
        self._stored_shape = [encoding.chunk[axis] for axis in encoding.order]
        self._axes = np.argsort(encoding.order).tolist()
        limit = self._bytes + 1024
        if len(encoding.codecs) > 1:
            limit = 2 * max(limit, _WIDEST_NUMBER_BYTES * math.prod(encoding.chunk))
        self._steps = [_step(json.loads(codec), limit, verify=verify) for codec in reversed(encoding.codecs)]

    def values(self, data: Bytes, offset: int, piece: int = 0) -> NDArray[Any]:
        """Return the chunk, which may be a view of `data`. `offset` and `piece` are for the error, if it is damaged."""
        try:
            for step in self._steps:
                data = np.frombuffer(step(data), np.uint8)
        except (*_FAILURES, INFLATE_ERROR) as error:
            raise CorruptDataError(offset, f"the chunk there does not decode ({error})", piece) from None
        if len(data) != self._bytes:
            raise CorruptDataError(offset, wrong_size(len(data), self._bytes), piece)
        return data.view(self._dtype).reshape(self._stored_shape).transpose(self._axes)


def wrong_size(found: int, wanted: int) -> str:
    return f"the chunk there holds {found} bytes, and should hold {wanted}"


@functools.lru_cache(256)
def decoder_for(encoding: Encoding, *, verify: bool) -> ChunkDecoder:
    return ChunkDecoder(encoding, verify=verify)
