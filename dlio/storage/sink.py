"""One file being written."""

import io
import os
from collections.abc import Callable
from typing import Any

from dlio.errors import failed


class Sink(io.RawIOBase):
    """A file object whose writes are whole, and whose failures name the file.

    It creates the file, and never replaces one, unless `existing` says that this run has made it already.
    `wrote` is told the size of each write, and may raise to stop the writer.
    """

    def __init__(self, path: str, wrote: Callable[[int], None] | None = None, *, existing: bool = False) -> None:
        self.path = path
        self._wrote = wrote
        self._position = 0
        self._fd = -1
        try:
            self._fd = os.open(path, os.O_RDWR | (0 if existing else os.O_CREAT | os.O_EXCL), 0o666)
        except OSError as error:
            raise failed("create", path, error) from None

    def write(self, data: Any) -> int:
        left = memoryview(data).cast("B")
        length = len(left)
        try:
            while left:
                written = os.pwrite(self._fd, left, self._position)
                left = left[written:]
                self._position = self._position + written
        except OSError as error:
            raise failed("write", self.path, error) from None
        if self._wrote:
            self._wrote(length)
        return length

    def write_at(self, offset: int, data: Any) -> None:
        """Write at `offset`, and go on from there."""
        self._position = offset
        self.write(data)

    def readinto(self, buffer: Any) -> int:
        length = os.preadv(self._fd, [buffer], self._position)
        self._position += length
        return length

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (os.fstat(self._fd).st_size if whence == io.SEEK_END else whence * self._position)
        return self._position

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        self._call(os.ftruncate, size)
        return size

    def fsync(self) -> None:
        """Wait until the file is on the storage."""
        self._call(os.fsync)

    def close(self) -> None:
        super().close()
        if self._fd >= 0:
            try:
                self._call(os.close)  # a network file system may report a full disk only now
            finally:
                self._fd = -1

    def _call(self, function: Callable[..., object], *arguments: int) -> None:
        try:
            function(self._fd, *arguments)
        except OSError as error:
            raise failed("write", self.path, error) from None


class MemorySink(Sink):
    """A small file, put together in memory so that many can be written in one call."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._position = 0
        self._fd = -1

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
