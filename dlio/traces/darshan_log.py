"""The layout of a Darshan log: a header, and a compressed region for the job, for the names and for each module.

PyDarshan is not used here. It makes a dictionary of each DXT segment, which takes ten times the segment's own 32 bytes,
and it cannot read a cut log.
"""

import bz2
import os
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError

_ByteOrder = Literal["<", ">"]

_BYTE_ORDERS: tuple[_ByteOrder, ...] = ("<", ">")
_MAGIC = 6567223
_CHUNK_BYTES = 1 << 20
_RECORDS_AT_ONCE = 1 << 14
_LONGEST_NAME = 1 << 16
# For each version of the log: the modules in its header, and the number of STDIO's. DXT_POSIX is the next.
_VERSIONS = {"3.10": (16, 7), "3.20": (16, 8), "3.21": (16, 8), "3.41": (64, 9)}
_POSIX = 1
_ZLIB, _BZIP2, _UNCOMPRESSED = range(3)

# The fields of a record, as name:count where there are several. Those from the second line on are floats.
# Names in capitals came with a later version of the module, and `_` stands for what is not needed.
_POSIX_FIELDS = (
    "opens FILENOS DUPS reads writes _:3 fsyncs fdsyncs RENAMES:3 _ bytes_read bytes_written last_byte_read "
    "last_byte_written consecutive_reads _ ascending_reads _:36 common_sizes:4 common_counts:4 _:4",
    "_ first_read first_write CLOSE_OPEN:2 last_read last_write _ read_seconds write_seconds _:7",
)
_STDIO_FIELDS = (
    "opens FILENOS reads writes seeks _ bytes_written bytes_read last_byte_read last_byte_written _:4",
    "_ write_seconds read_seconds _:2 first_write first_read _:2 last_write last_read _:4",
)
# For each version of a module, the fields that it lacks.
_POSIX_VERSIONS = {2: "FILENOS DUPS RENAMES CLOSE_OPEN", 3: "FILENOS DUPS RENAMES", 4: ""}
_STDIO_VERSIONS = {1: "FILENOS", 2: ""}
_SEGMENT = [("offset", "i8"), ("length", "i8"), ("start", "f8"), ("end", "f8")]
_SEGMENT_VERSIONS = {1: _SEGMENT, 2: [*_SEGMENT, ("pthread", "u8")]}


def byte_order(head: bytes) -> _ByteOrder | None:
    """Return the byte order of a log that begins so, or None if it is no log."""
    return next((order for order in _BYTE_ORDERS if head[8:16] == struct.pack(f"{order}q", _MAGIC)), None)


class Segments(NamedTuple):
    """Some of the reads or writes of one file by one rank."""

    record_id: int
    rank: int
    are_writes: bool
    table: NDArray[Any]


class _Module(NamedTuple):
    offset: int
    length: int
    version: int
    is_partial: bool  # whether Darshan ran out of memory for it


class _Region:
    """The decompressed bytes of a region, which has a stream from each rank."""

    def __init__(self, log: "Log", offset: int, length: int) -> None:
        self._chunks = log.chunks(offset, length)
        self._buffer = bytearray()

    def read(self, count: int) -> bytes:
        """Return so many bytes, or fewer at the end."""
        while len(self._buffer) < count and (chunk := next(self._chunks, None)) is not None:
            self._buffer += chunk
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken


class Log:
    """One log. `is_cut` is set as soon as something is found to end early, or to be damaged."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self.is_cut = False
        head = file.read(2048)
        self._order: _ByteOrder = byte_order(head) or "<"
        version = head[:8].partition(b"\0")[0].decode("ascii", "replace")
        if version not in _VERSIONS:
            raise UsageError(
                f"{path} is a Darshan log of format {version!r}. dlio reads {', '.join(_VERSIONS)}. "
                "darshan-convert brings an older one of Darshan 3 up to date."
            )
        count, stdio = _VERSIONS[version]
        header = struct.Struct(f"{self._order}16xB{'7xQ' if count > 16 else '3xI'}{2 + 2 * count}Q{count}I")
        if len(head) < header.size:
            raise UsageError(f"{path} is a Darshan log that is cut within its header, so nothing of it can be used.")
        self._compression, partial, *numbers = header.unpack_from(head)
        if self._compression not in (_ZLIB, _BZIP2, _UNCOMPRESSED):
            raise UsageError(f"{path} is a Darshan log with an unknown compression, number {self._compression}.")
        self._names = (numbers[0], numbers[1])
        self.posix, self.stdio, self.dxt = (
            _Module(numbers[2 + 2 * at], numbers[3 + 2 * at], numbers[2 + 2 * count + at], bool(partial >> at & 1))
            for at in (_POSIX, stdio, stdio + 1)
        )
        job = struct.Struct(f"{self._order}{7 if count > 16 else 5}q1024s")
        end = numbers[0] or os.fstat(file.fileno()).st_size
        text = _Region(self, header.size, end - header.size).read(job.size)
        if len(text) < job.size:
            raise UsageError(
                f"{path} is a Darshan log that is cut or damaged at offset {header.size}, before any record."
            )
        *values, metadata = job.unpack(text)
        self.start_ns: int = (values[1] * 10**9 + (values[2] if count > 16 else 0)) % 2**62
        self.ranks: int = values[-2]
        self.job_id: int = values[-1] % 2**31  # Without MPI or a scheduler, this is the process's id.
        parent = re.search(rb"fork_parent=(\d{1,9})", metadata)
        self.parent_pid = int(parent[1]) if parent else None

    def chunks(self, offset: int, length: int) -> Iterator[bytes]:
        """Yield a region's decompressed bytes."""
        stream: Any = None
        data = b""
        try:
            while length > 0 or data or stream:
                if not data and length > 0 and getattr(stream, "needs_input", True):
                    data = os.pread(self._file.fileno(), min(length, _CHUNK_BYTES), offset)
                    if not data:
                        self.is_cut = True
                    offset += len(data)
                    length = length - len(data) if data else 0
                if self._compression == _UNCOMPRESSED:
                    chunk = data
                    data = b""
                else:
                    if not stream:
                        stream = zlib.decompressobj(wbits=47) if self._compression == _ZLIB else bz2.BZ2Decompressor()
                    chunk = stream.decompress(data, _CHUNK_BYTES)
                    if not (chunk or data or stream.eof or length):
                        raise EOFError
                    data = stream.unused_data if stream.eof else getattr(stream, "unconsumed_tail", b"")
                    stream = None if stream.eof else stream
                yield chunk
        except (OSError, EOFError, OverflowError, zlib.error):
            self.is_cut = True

    def names(self) -> Iterator[tuple[int, str]]:
        """Yield each record's id and path."""
        number = struct.Struct(f"{self._order}Q")
        text = b""
        for chunk in self.chunks(*self._names):
            text += chunk
            at = 0
            while (end := text.find(b"\0", at + number.size)) >= 0:
                yield number.unpack_from(text, at)[0], os.fsdecode(text[at + number.size : end])
                at = end + 1
            text = text[at:]
            if len(text) > _LONGEST_NAME:
                self.is_cut = True
                return

    def _known(self, module: _Module, name: str, versions: dict[int, Any]) -> Any:
        if module.version not in versions:
            known = " and ".join(map(str, versions))
            raise UsageError(f"{self.path} has version {module.version} of Darshan's {name}. dlio reads {known}.")
        return versions[module.version]

    def _record_type(self, lines: tuple[str, str], absent: str) -> np.dtype[Any]:
        columns: list[Any] = [("id", "u8"), ("rank", "i8")]
        for line, kind in zip(lines, ("i8", "f8"), strict=True):
            for name, _, count in (word.partition(":") for word in line.split()):
                if name not in absent.split():
                    own = f"_{len(columns)}" if name == "_" else name.lower()
                    columns.append((own, kind, (int(count),) if count else ()))
        return np.dtype(columns).newbyteorder(self._order)

    def records(self) -> Iterator[NDArray[Any]]:
        """Yield tables of the records of POSIX and of STDIO, with the fields that their version has."""
        for module, name, lines, versions in (
            (self.posix, "POSIX module", _POSIX_FIELDS, _POSIX_VERSIONS),
            (self.stdio, "STDIO module", _STDIO_FIELDS, _STDIO_VERSIONS),
        ):
            if module.length:
                kind = self._record_type(lines, self._known(module, name, versions))
                region = _Region(self, module.offset, module.length)
                while data := region.read(_RECORDS_AT_ONCE * kind.itemsize):
                    yield np.frombuffer(data, kind, len(data) // kind.itemsize)

    def segments(self) -> Iterator[Segments]:
        """Yield what DXT recorded of the POSIX calls."""
        if not self.dxt.length:
            return
        kind = np.dtype(self._known(self.dxt, "DXT module", _SEGMENT_VERSIONS)).newbyteorder(self._order)
        record = struct.Struct(f"{self._order}Qq72xqq")
        region = _Region(self, self.dxt.offset, self.dxt.length)
        while len(data := region.read(record.size)) == record.size:
            record_id, rank, writes, reads = record.unpack(data)
            for are_writes, left in ((True, writes), (False, reads)):
                while left > 0:
                    data = region.read(min(left, _RECORDS_AT_ONCE) * kind.itemsize)
                    if len(data) < kind.itemsize:
                        self.is_cut = True
                        return
                    left -= len(data) // kind.itemsize
                    yield Segments(record_id, rank, are_writes, np.frombuffer(data, kind, len(data) // kind.itemsize))
