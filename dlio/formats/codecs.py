"""Compression of whole files. Decompression works on bytes that the caller reads, and compression works in blocks."""

import bz2
import lzma
import re
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from isal import igzip_lib

from dlio._native.checksum import crc32
from dlio._native.columns import Bytes
from dlio.errors import damaged
from dlio.formats.limits import check_expansion
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink

T = TypeVar("T")
R = TypeVar("R")

INFLATE_ERROR = cast(type[Exception], igzip_lib.IsalError)  # its stub calls the class an instance
END_OF_STREAM = 2**62  # an offset past the end of any stream
_STEP_BYTES = 1 << 20
_LOOKAHEAD = 32  # how many blocks may be in compression at once
ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # of a frame, or a skippable one as pzstd writes
# What each value of dataset.compression adds to the name of a file that is compressed whole.
SUFFIXES = {"none": "", "gzip": ".gz", "bz2": ".bz2", "xz": ".xz", "zstd": ".zst"}


class CompressedRange(NamedTuple):
    """The compressed bytes of a file, from `start` to `end` or to the file's end. Only a zip member has a `crc`."""

    codec: str
    start: int = 0
    end: int | None = None
    crc: int | None = None


class _Decompressor(Protocol):
    """The interface of `bz2.BZ2Decompressor`, but for writing to a given buffer."""

    @property
    def eof(self) -> bool: ...

    @property
    def needs_input(self) -> bool: ...

    @property
    def unused_data(self) -> bytes | memoryview: ...

    def decompress_into(self, data: bytes | memoryview, out: Bytes) -> int: ...


class _Stored:
    """A decompressor that changes nothing, for a stored zip member or a plain file among compressed ones."""

    eof = False
    unused_data = b""

    def __init__(self) -> None:
        self._buffered = np.empty(0, np.uint8)

    @property
    def needs_input(self) -> bool:
        return not len(self._buffered)

    def decompress_into(self, data: bytes | memoryview, out: Bytes) -> int:
        if data:
            self._buffered = np.concatenate((self._buffered, np.frombuffer(data, np.uint8)))
        written = min(len(out), len(self._buffered))
        out[:written] = self._buffered[:written]
        self._buffered = self._buffered[written:]
        return written


class _Copying:
    """Adapts a library's decompressor that returns new bytes."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._library = make(*arguments)
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress_into(self, data: bytes | memoryview, out: Bytes) -> int:
        library = self._library
        decompressed = library.decompress(data, min(len(out), _STEP_BYTES))
        out[: len(decompressed)] = np.frombuffer(decompressed, np.uint8)
        self.eof = library.eof
        self.needs_input = library.needs_input
        self.unused_data = library.unused_data
        return len(decompressed)


def _zstd_decompressor() -> _Decompressor:
    from dlio.formats.zstd import FrameDecompressor

    return FrameDecompressor()


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": partial(_Copying, igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP),
    "zlib": partial(_Copying, igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB),
    "deflate": partial(_Copying, igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_DEFLATE),
    "bz2": partial(_Copying, bz2.BZ2Decompressor),
    "xz": partial(_Copying, lzma.LZMADecompressor),
    "zstd": _zstd_decompressor,
    "stored": _Stored,
}


def sniff(head: bytes) -> CompressedRange | None:
    """Recognise gzip, bz2, xz and zstd by a file's first ten bytes."""
    if ZSTD_MAGIC.match(head):
        return CompressedRange("zstd")
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return CompressedRange("bz2")
    if head.startswith(b"\xfd7zXZ\0"):
        return CompressedRange("xz")
    return CompressedRange("gzip") if head.startswith(b"\x1f\x8b\x08") else None


class Inflater:
    """Decompresses one stream, and does no I/O.

    When `take_into` writes nothing and `finished` is false, read the file at `offset` and pass the bytes to `feed`.
    """

    def __init__(self, path: str, stream: CompressedRange, file_bytes: int) -> None:
        self.offset = stream.start
        self.end = file_bytes if stream.end is None else stream.end
        self.position = 0  # in the decompressed data
        self.finished = False
        self.path = path
        self._stream = stream
        self._decompressor = _DECOMPRESSORS[stream.codec]()
        self._input: bytes | memoryview = b""
        self._crc = 0
        self._input_offset = stream.start

    def feed(self, data: Bytes) -> None:
        """`data` must stay unchanged until the inflater needs more."""
        self._input = data.data
        self._input_offset = self.offset
        self.offset += len(data)

    def take_into(self, out: Bytes) -> int:
        """Write the next decompressed bytes to `out`, which is not empty, and return how many. They may not fill it."""
        while not self.finished:
            if self._decompressor.eof:
                if self._input[:1] == b"\0":  # Zeros may pad the space between two members.
                    self._input = bytes(self._input).lstrip(b"\0")
                if self._input and self._stream.codec != "deflate":
                    self._decompressor = _DECOMPRESSORS[self._stream.codec]()
                    continue
                if self.offset < self.end:
                    break
                self._finish()
                break
            if written := self._decompress(out):
                return written
            if not self._decompressor.eof and self._decompressor.needs_input:
                if self.offset < self.end:
                    break
                if self._stream.codec != "stored":
                    raise damaged(self.path, self.end, f"its {self._stream.codec} data ends too soon")
                self._finish()
        return 0

    def pass_over(self, most_bytes: int) -> int:
        """Drop the next decompressed bytes, as many as `take_into` would write, and return how many."""
        return self.take_into(np.empty(min(most_bytes, _STEP_BYTES), np.uint8))

    def _decompress(self, out: Bytes) -> int:
        try:
            written = self._decompressor.decompress_into(self._input, out)
        except (INFLATE_ERROR, lzma.LZMAError, OSError) as error:
            reason = f"the {self._stream.codec} data up to offset {self.offset} does not decompress ({error})"
            raise damaged(self.path, self._input_offset, reason) from None
        self._input = self._decompressor.unused_data if self._decompressor.eof else b""
        self.position += written
        check_expansion(self.path, self.position, self.end)
        if self._stream.crc is not None:
            self._crc = crc32(out[:written], self._crc)
        return written

    def _finish(self) -> None:
        self.finished = True
        if self._stream.crc not in (None, self._crc):
            raise damaged(self.path, self._stream.start, "the zip member there fails its CRC-32 checksum")


class Inflated:
    """The decompressed data of a file, with the `read_at` of a `MeteredFile`. Offsets must never decrease."""

    def __init__(self, source: MeteredFile, stream: CompressedRange) -> None:
        self._source = source
        self._inflater = Inflater(source.path, stream, source.size)
        self._buffered = bytearray()  # the bytes just before the inflater's position

    @property
    def size(self) -> int:
        """The bytes decompressed so far, which is the size of the data once a read has come up short."""
        return self._inflater.position

    def read_at(self, offset: int, length: int) -> Bytes:
        inflater = self._inflater
        while True:
            del self._buffered[: max(0, offset - (inflater.position - len(self._buffered)))]
            missing = offset + length - inflater.position
            if missing <= 0 or inflater.finished:
                return np.frombuffer(self._buffered[:length], np.uint8)
            step = np.empty(min(missing, _STEP_BYTES), np.uint8)
            written = inflater.take_into(step)
            self._buffered += step[:written].data
            if not written and not inflater.finished:
                wanted = min(max(missing, 1 << 16), _STEP_BYTES, inflater.end - inflater.offset)
                compressed = self._source.read_at(inflater.offset, wanted)
                if not len(compressed):
                    raise damaged(self._source.path, self._source.size, "its compressed data ends too soon")
                inflater.feed(compressed)

    def check_rest(self) -> None:
        """Decompress to the end of the stream, and raise DamagedError if it is cut or fails its checksum."""
        self.read_at(END_OF_STREAM, 1)


def in_order(work: Callable[[T], R], items: Iterable[T], pool: Executor | None) -> Iterator[R]:
    """Map `work` over `items` in order. With a `pool`, a bounded number of items are worked on ahead of the caller."""
    if pool is None:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) == _LOOKAHEAD:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _compress(codec: str, level: int, block: bytes) -> bytes:
    # zlib, not isal: isal has four levels, and its output depends on the CPU, so hosts would write different bytes.
    if codec == "bz2":
        return bz2.compress(block, max(level, 1))
    if codec == "xz":
        return lzma.compress(block, filters=[{"id": lzma.FILTER_LZMA2, "preset": level, "dict_size": _STEP_BYTES}])
    if codec == "zstd":
        import zstandard

        return zstandard.ZstdCompressor(max(level, 1), write_checksum=True).compress(block)
    deflater = zlib.compressobj(level, wbits=-15)
    return deflater.compress(block) + deflater.flush(zlib.Z_SYNC_FLUSH)


def write_compressed(
    sink: Sink, blocks: Iterable[Bytes | bytes], codec: str, level: int, pool: Executor | None
) -> tuple[int, int]:
    """Write `blocks` as one stream, and return their length and checksum.

    Each block is compressed on its own, so any number of threads gives the same bytes.
    """
    update_checksum = zlib.adler32 if codec == "zlib" else crc32
    length = 0
    checksum = update_checksum(b"")

    def copies() -> Iterator[bytes]:
        nonlocal length, checksum
        for block in map(bytes, blocks):
            length += len(block)
            checksum = update_checksum(block, checksum)
            yield block

    sink.write({"gzip": b"\x1f\x8b\x08\0\0\0\0\0\0\xff", "zlib": b"\x78\x9c"}.get(codec, b""))
    for compressed in in_order(partial(_compress, codec, level), copies(), pool):
        sink.write(compressed)
    if codec not in ("bz2", "xz", "zstd"):
        trailers = {"gzip": struct.pack("<II", checksum, length % 2**32), "zlib": struct.pack(">I", checksum)}
        sink.write(b"\x03\0" + trailers.get(codec, b""))  # an empty last block
    return length, checksum
