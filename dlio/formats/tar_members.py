"""Lists the files in a tar archive, or in several that were joined end to end."""

import re
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from dlio.errors import UsageError, damaged
from dlio.formats import codecs
from dlio.storage.metered_file import MeteredFile

BLOCK = tarfile.BLOCKSIZE
_AHEAD_BYTES = 8 << 10  # read ahead this far, which covers a header and the small members after it
_LARGEST_HEADER_BYTES = 1 << 20
_INTEGER = re.compile(rb"\s*-?\d{1,18}\s*")
_LONGEST_INTEGER_BYTES = 24
_USUAL_PADDING_BYTES = tarfile.RECORDSIZE + 2 * BLOCK
_RECORD_BLOCKS = (32, 64, 126, 128, 256, 512, 1024, 2048)  # what people give to `tar -b`


class Member(NamedTuple):
    """A regular file in a tar archive, or a link, which has no data."""

    name: str
    archive: int  # which of the joined archives it is in
    start: int  # the offset of its headers
    data: int  # the offset of its data
    size: int
    is_link: bool
    is_integer: bool = False  # whether its data is the text of one, as a class's is

    @property
    def end(self) -> int:
        return self.data + padded(self.size)


def padded(size: int) -> int:
    return size + -size % BLOCK


class _ForwardReader:
    """A buffered file object for tarfile. It only moves forward, because compressed data cannot be read backwards."""

    def __init__(self, source: MeteredFile, stream: codecs.CompressedRange | None) -> None:
        self.data = codecs.Inflated(source, stream) if stream else source
        self._position = 0
        self._buffered_at = 0
        self._buffered = b""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int) -> None:
        self._position = offset

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_HEADER_BYTES or self._position < self._buffered_at:
            raise tarfile.ReadError("a header has an impossible size")
        if self._position + size > self._buffered_at + len(self._buffered):
            self._buffered_at = self._position
            self._buffered = self.data.read_at(self._position, size + _AHEAD_BYTES).tobytes()
        data = self._buffered[self._position - self._buffered_at : self._position - self._buffered_at + size]
        self._position += len(data)
        return data

    def skip_zeros(self) -> bool:
        """Move to the first block that is not all zeros, and return whether there is one."""
        while data := self.read(_AHEAD_BYTES):
            if rest := len(data.lstrip(b"\0")):
                self._position = (self._position - rest) // BLOCK * BLOCK
                return True
        return False


def _is_padding(zeros: int, archive_bytes: int) -> bool:
    """Return whether so many zeros end an archive, and are not what an interrupted download has yet to fill."""
    records = (BLOCK * blocks for blocks in _RECORD_BLOCKS)
    return zeros <= _USUAL_PADDING_BYTES or any(
        zeros < size + 2 * BLOCK and not archive_bytes % size for size in records
    )


def _member(file: Any, info: tarfile.TarInfo, archive: int) -> Member:
    size = info.size if info.isreg() else 0
    file.seek(info.offset_data)
    is_integer = 0 < size <= _LONGEST_INTEGER_BYTES and bool(_INTEGER.fullmatch(file.read(size)))
    return Member(info.name, archive, info.offset, info.offset_data, size, not info.isreg(), is_integer)


def members_of(source: MeteredFile, stream: codecs.CompressedRange | None) -> Iterator[Member]:
    """Yield the members up to the end of the file, as `tar --ignore-zeros` lists them."""
    file: Any = _ForwardReader(source, stream)
    at = 0
    number = 0
    try:
        while number == 0 or file.skip_zeros():
            at = file.tell()
            start = at
            archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
            while member := archive.next():
                archive.members.clear()  # tarfile would otherwise keep every member in memory
                at = archive.offset
                if member.issparse() or member.size < 0:
                    raise UsageError(f"{source.path} holds {member.name} as a sparse file. Pack it without --sparse.")
                if member.isreg() or member.islnk() or member.issym():
                    yield _member(file, member, number)
            file.seek(at)  # tarfile treats a broken header as the end, so check for the real end marker
            if file.read(BLOCK) != bytes(BLOCK):
                raise tarfile.ReadError("there is neither a sound header nor the mark of the end")
            number += 1
        if not _is_padding(file.tell() - at, file.tell() - start):
            raise tarfile.ReadError("from there on it has only zeros, and far more than pad an archive")
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        offset = min(at, file.data.size)
        raise damaged(source.path, offset, f"as a tar file: {error}", decompressed=bool(stream)) from None
