"""The zip container, for NPZ and zipped CSV.

zipfile reads the directories. Writing is done here, because zipfile cannot write a member whose parts come from many
threads and ranks.
"""

import struct
import zipfile
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from dlio._native.checksum import crc32
from dlio._native.columns import Bytes
from dlio.errors import UsageError, damaged
from dlio.formats.codecs import CompressedRange, write_compressed
from dlio.storage.metered_file import MeteredFile
from dlio.storage.sink import Sink

_IN_ZIP64 = 0xFFFFFFFF
_VERSION = 45
_EPOCH = 0x21 << 16  # 1980-01-01, so that the bytes do not depend on the clock
_CODECS = {zipfile.ZIP_STORED: "stored", zipfile.ZIP_DEFLATED: "deflate", zipfile.ZIP_BZIP2: "bz2"}


class Member(NamedTuple):
    """A member being written. Sizes are always in zip64 form, so a header's length does not depend on them."""

    name: str
    offset: int
    size: int = 0
    crc: int = 0
    deflated_size: int | None = None

    @property
    def start(self) -> int:
        """The offset at which the member's data begins."""
        return self.offset + 30 + len(self.name.encode()) + 20

    @property
    def end(self) -> int:
        return self.start + (self.size if self.deflated_size is None else self.deflated_size)

    def _common(self, extra_bytes: int) -> bytes:
        method = zipfile.ZIP_STORED if self.deflated_size is None else zipfile.ZIP_DEFLATED
        utf8 = 0 if self.name.isascii() else 0x800
        lengths = (_IN_ZIP64, _IN_ZIP64, len(self.name.encode()), extra_bytes)
        return struct.pack("<3H4I2H", _VERSION, utf8, method, _EPOCH, self.crc, *lengths)

    def header(self) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.end - self.start)
        return b"PK\3\4" + self._common(len(extra)) + self.name.encode() + extra

    def entry(self) -> bytes:
        extra = struct.pack("<2H3Q", 1, 24, self.size, self.end - self.start, self.offset)
        rest = struct.pack("<3H2I", 0, 0, 0, 0o100644 << 16, _IN_ZIP64)
        return b"PK\1\2" + bytes((_VERSION, 3)) + self._common(len(extra)) + rest + self.name.encode() + extra


def write_deflated(
    sink: Sink, name: str, offset: int, blocks: Iterable[Bytes | bytes], level: int, pool: Executor | None
) -> Member:
    """Write the data of a deflated member whose header will be at `offset`."""
    start = sink.seek(Member(name, offset).start)
    size, crc = write_compressed(sink, blocks, "deflate", level, pool)
    return Member(name, offset, size, crc, sink.tell() - start)


def write_stored(sink: Sink, name: str, offset: int, blocks: Iterable[Bytes | bytes]) -> Member:
    """Write the data of a member that is not compressed, and whose header will be at `offset`."""
    start = sink.seek(Member(name, offset).start)
    crc = 0
    for block in blocks:
        crc = crc32(block, crc)
        sink.write(block)
    return Member(name, offset, sink.tell() - start, crc)


def write_directory(sink: Sink, members: Sequence[Member]) -> None:
    """Write the members' headers, and the directory after the last of them."""
    for member in members:
        sink.write_at(member.offset, member.header())
    entries = b"".join(member.entry() for member in members)
    start = members[-1].end
    count = len(members)
    sink.write_at(
        start,
        entries
        + struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, len(entries), start)
        + struct.pack("<4sIQI", b"PK\6\7", 0, start + len(entries), 1)
        + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, len(entries), min(start, _IN_ZIP64), 0),
    )


def read_directory(source: MeteredFile) -> dict[str, zipfile.ZipInfo]:
    """Return the files in an archive by name."""
    try:
        with zipfile.ZipFile(source) as archive:
            return {info.filename: info for info in archive.infolist() if not info.filename.endswith("/")}
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError) as error:
        raise damaged(source.path, source.size, f"it does not end in a sound zip directory ({error})") from None


def open_member(source: MeteredFile, info: zipfile.ZipInfo) -> tuple[CompressedRange, int]:
    """Return a member's data as a stream, and the CRC-32 in its header, which a streaming writer leaves 0."""
    if info.flag_bits & 1 or info.compress_type not in _CODECS:
        raise UsageError(f"{source.path} is encrypted, or compressed by a method other than deflate and bzip2.")
    header = source.read_at(info.header_offset, 30).tobytes() if info.header_offset >= 0 else b""
    if len(header) < 30 or not header.startswith(b"PK\3\4"):
        raise damaged(source.path, max(info.header_offset, 0), f"the zip header of {info.filename} is not there")
    crc, name_bytes, extra_bytes = struct.unpack("<14xI8x2H", header)
    start = info.header_offset + 30 + name_bytes + extra_bytes
    if start + info.compress_size > source.size:
        raise damaged(source.path, source.size, f"it ends inside {info.filename}")
    return CompressedRange(_CODECS[info.compress_type], start, start + info.compress_size, info.CRC), crc
