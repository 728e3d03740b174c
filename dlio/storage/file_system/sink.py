"""One file of a file system being written, through the page cache or past it."""

import ctypes
import errno
import io
import mmap
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from dlio.errors import failed
from dlio.storage.engines.writing import Target, WriteEngine, Wrote
from dlio.storage.file_system.direct import block_of, check_transfer_size
from dlio.storage.sink import Sink

WRITE_BEHIND_BYTES = 16 << 20  # A stretch of this size is sent to the storage as soon as it has been written.
_STRETCHES_IN_FLIGHT = 4
_BOUNCE_BYTES = 16 << 20

# The flags of sync_file_range, which Python's `os` lacks.
_START_WRITING = 2
_WRITE_AND_WAIT = 7
_sync_file_range = ctypes.CDLL(None, use_errno=True).sync_file_range
_sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint


class FileSink(Sink):
    """One thread's descriptor of a file. It creates the file and never replaces one, unless that is `existing`."""

    _open_flags = os.O_RDWR

    def __init__(self, engine: WriteEngine, target: Target, size: int, wrote: Wrote, *, existing: bool) -> None:
        super().__init__()
        self._fd = -1
        self._engine = engine
        self._target = target
        self._wrote = wrote
        path = target.path
        self.path = target.final_path or path
        self._request_bytes = engine.options.transfer_size
        self._writes_behind = engine.options.write_behind and size > WRITE_BEHIND_BYTES
        self._unsent = range(0)
        self._in_flight: deque[range] = deque()
        began = perf_counter()
        with self._explained("create"):
            self._fd = os.open(path, self._open_flags | (0 if existing else os.O_CREAT | os.O_EXCL), 0o666)
        engine.count_open(target, began)

    @contextmanager
    def _explained(self, action: str = "write") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise failed(action, self.path, error) from None

    def _size(self) -> int:
        with self._explained():
            return os.fstat(self._fd).st_size

    def _send(self, stretch: range, how: int) -> None:
        if _sync_file_range(self._fd, stretch.start, len(stretch), how):
            number = ctypes.get_errno()
            if number not in (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP):  # fsync then does it all.
                raise OSError(number, os.strerror(number))

    def _start_stretch(self) -> None:
        """Send what has been written since the last stretch to the storage, and wait for the oldest stretch."""
        self._send(self._unsent, _START_WRITING)
        self._in_flight.append(self._unsent)
        self._unsent = range(0)
        if len(self._in_flight) > _STRETCHES_IN_FLIGHT:
            oldest = self._in_flight.popleft()
            self._send(oldest, _WRITE_AND_WAIT)
            if self._engine.options.drop_behind:
                os.posix_fadvise(self._fd, oldest.start, len(oldest), os.POSIX_FADV_DONTNEED)

    def _write_behind(self, offset: int, length: int) -> None:
        """Note a write, and send a stretch on its way once it is full or the writer has moved elsewhere.

        Left to itself, the kernel keeps the device idle until gigabytes are dirty, and fsync then waits for all of
        them. Dropping what has arrived keeps a checkpoint from pushing the dataset out of the page cache.
        """
        if self._unsent and self._unsent.stop != offset:
            self._start_stretch()
        self._unsent = range(self._unsent.start if self._unsent else offset, offset + length)
        if len(self._unsent) + length > WRITE_BEHIND_BYTES:  # Another write of this size would not fit.
            self._start_stretch()

    def _write_requests(self, data: memoryview, offset: int) -> None:
        """Write `data` in requests of at most the transfer size.

        A request's time includes any wait for earlier stretches, which is how slow storage makes itself felt.
        """
        while data:
            began = perf_counter()
            try:
                written = os.pwrite(self._fd, data[: self._request_bytes], offset)
                if self._writes_behind:
                    self._write_behind(offset, written)
            except OSError as error:
                raise failed("write", self.path, error) from None
            self._engine.count_write(self._target, began, offset, written)
            self._engine.check()
            self._wrote(written)
            data = data[written:]
            offset += written

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        self._write_requests(view, self._position)
        self._position += len(view)
        return len(view)

    def readinto(self, buffer: Any) -> int:
        with self._explained("read"):
            length = os.preadv(self._fd, [buffer], self._position)
        self._position += length
        return length

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        with self._explained():
            os.ftruncate(self._fd, size)
        return size

    def finish(self) -> int:
        """Write what is held back, and return the file's size."""
        return self._size()

    def fsync(self) -> None:
        """Wait until the file is on the storage, with what other threads wrote to it."""
        began = perf_counter()
        with self._explained():
            os.fsync(self._fd)
        self._engine.count_fsync(self._target, began)

    def close(self) -> None:
        super().close()
        descriptor = self._fd
        self._fd = -1
        if descriptor >= 0:
            with self._explained():
                os.close(descriptor)  # A network file system may report a full disk only now.


class DirectSink(FileSink):
    """Writes with O_DIRECT, which takes only whole blocks from aligned memory.

    Other bytes are gathered in a bounce buffer first. The writer may seek only between whole blocks.
    """

    _open_flags = os.O_RDWR | os.O_DIRECT

    def __init__(self, engine: WriteEngine, target: Target, size: int, wrote: Wrote, *, existing: bool) -> None:
        super().__init__(engine, target, size, wrote, existing=existing)
        self._writes_behind = False
        self._block = block_of(self._fd, self.path, "checkpoint")
        check_transfer_size(self._request_bytes, self._block, self.path, "checkpoint")
        if self._request_bytes:
            self._request_bytes -= self._request_bytes % self._block
        # A mapping is aligned to a page, and takes no memory until it is touched.
        self._bounce = memoryview(mmap.mmap(-1, self._request_bytes or _BOUNCE_BYTES, mmap.MAP_PRIVATE))
        self._held = 0  # So many bytes before the position are still in the bounce buffer.

    def _is_aligned(self, data: memoryview) -> bool:
        address: int = np.frombuffer(data, np.uint8).ctypes.data
        return address % self._block == 0

    def write(self, data: Any) -> int:
        whole = memoryview(data).cast("B")
        left = whole
        while left:
            if not self._held and len(left) >= self._block and self._is_aligned(left):
                length = len(left) - len(left) % self._block
                self._write_requests(left[:length], self._position)
            else:
                length = min(len(left), len(self._bounce) - self._held)
                self._bounce[self._held : self._held + length] = left[:length]
                self._held += length
            self._position += length
            left = left[length:]
            if self._held == len(self._bounce):
                self._write_held()
        return len(whole)

    def _write_held(self) -> None:
        """Empty the bounce buffer. A last block that is not whole is padded, and the file is then cut back."""
        held = self._held
        self._held = 0
        padding = -held % self._block
        self._bounce[held : held + padding] = bytes(padding)
        self._write_requests(self._bounce[: held + padding], self._position - held)
        if padding:
            self.truncate(self._position)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (offset, whence) not in ((self._position, io.SEEK_SET), (0, io.SEEK_CUR)):
            if self._held % self._block or offset % self._block or whence != io.SEEK_SET:
                raise io.UnsupportedOperation("a direct write can seek only between whole blocks")
            self._write_held()
        return super().seek(offset, whence)

    def finish(self) -> int:
        self._write_held()
        return super().finish()
