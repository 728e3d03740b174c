"""The file object that a format or a checkpoint writes to."""

import io
from typing import Any


class Sink(io.RawIOBase):
    """One file being written. A write takes all of its bytes, and a failure is a DlioError that names the file."""

    path = ""  # as messages name it

    def __init__(self) -> None:
        self._position = 0

    def _size(self) -> int:
        raise NotImplementedError

    def write(self, data: Any) -> int:
        raise NotImplementedError

    def write_at(self, offset: int, data: Any) -> None:
        """Write at `offset`, and go on from there."""
        self.seek(offset)
        self.write(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_CUR:
            offset += self._position
        elif whence == io.SEEK_END:
            offset += self._size()
        self._position = offset
        return offset


class MemorySink(Sink):
    """A small file, put together in memory so that many can be written in one call."""

    def __init__(self) -> None:
        self._position = 0
        self.data = bytearray()

    def _size(self) -> int:
        return len(self.data)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        start = self._position
        if start > len(self.data):
            self.truncate(start)
        self._position += view.nbytes
        self.data[start : self._position] = view
        return view.nbytes

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        self.data[size:] = bytes(max(0, size - len(self.data)))
        return size
