"""Lists the files in a tar archive, or in several that were joined end to end."""

import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from dlio.errors import UsageError, damaged
from dlio.formats import codecs
from dlio.storage.metered_file import MeteredFile

BLOCK = tarfile.BLOCKSIZE
_AHEAD_BYTES = 8 << 10  # read ahead this far, which covers a header and the small members after it
_LARGEST_HEADER_BYTES = 1 << 20


class Member(NamedTuple):
    """A regular file in a tar archive, or a link, which has no data."""

    name: str
    archive: int  # which of the joined archives it is in
    start: int  # the offset of its headers
    data: int  # the offset of its data
    size: int
    is_link: bool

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


def members_of(source: MeteredFile, stream: codecs.CompressedRange | None) -> Iterator[Member]:
    """Yield the members up to the end of the file, as `tar --ignore-zeros` lists them."""
    file: Any = _ForwardReader(source, stream)
    at = 0
    number = 0
    try:
        while number == 0 or file.skip_zeros():
            at = file.tell()
            archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
            while member := archive.next():
                archive.members.clear()  # tarfile would otherwise keep every member in memory
                at = archive.offset
                if member.issparse() or member.size < 0:
                    raise UsageError(f"{source.path} holds {member.name} as a sparse file. Pack it without --sparse.")
                if member.isreg() or member.islnk() or member.issym():
                    size = member.size if member.isreg() else 0
                    yield Member(member.name, number, member.offset, member.offset_data, size, not member.isreg())
            file.seek(at)  # tarfile treats a broken header as the end, so check for the real end marker
            if file.read(BLOCK) != bytes(BLOCK):
                raise tarfile.ReadError("there is neither a sound header nor the mark of the end")
            number += 1
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        offset = min(at, file.data.size)
        raise damaged(source.path, offset, f"as a tar file: {error}", decompressed=bool(stream)) from None
