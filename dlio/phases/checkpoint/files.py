"""Moves one large file of a checkpoint to and from a file system."""

import ctypes
import errno
import os
from collections import deque
from collections.abc import Iterator

from dlio._native.columns import Bytes
from dlio.errors import damaged, failed
from dlio.phases.checkpoint.payload import Payload
from dlio.phases.checkpoint.store import SPAN_BYTES, Reading
from dlio.storage.sink import Sink

REQUEST_BYTES = 1 << 20  # which is still in the CPU's cache when the kernel copies it, or when it is verified
_SPANS_BEHIND = 4  # of each thread, on their way to the storage
_WRITE = 2
_WRITE_AND_WAIT = 7  # SYNC_FILE_RANGE_*

_sync_file_range = ctypes.CDLL(None, use_errno=True).sync_file_range
_sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint


class FileWriting(Sink):
    """One thread's way into a file."""

    def _write_back(self, start: int, how: int) -> None:
        if _sync_file_range(self._fd, start, SPAN_BYTES, how):
            number = ctypes.get_errno()
            if number not in (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP):  # fsync then does it all
                raise failed("write", self.path, OSError(number, os.strerror(number)))

    def write_spans(
        self, payload: Payload, starts: Iterator[int], size: int, buffer: Bytes, *, durable: bool, drop: bool
    ) -> None:
        """Write the spans that begin at `starts`, which other threads draw from too.

        Left to itself, the kernel keeps the device idle until gigabytes are dirty, and the fsync then waits for all
        of them. So a file that is to be `durable` is sent on its way span by span. To `drop` those that have arrived
        keeps a checkpoint from pushing the dataset out of the page cache.
        """
        behind: deque[int] = deque()
        for start in starts:
            for offset in range(start, min(start + SPAN_BYTES, size), REQUEST_BYTES):
                piece = buffer[: size - offset]
                payload.fill(piece, offset)
                self.write_at(offset, piece)
            if durable and size > SPAN_BYTES:
                self._write_back(start, _WRITE)
                behind.append(start)
            if len(behind) > _SPANS_BEHIND:
                self._write_back(oldest := behind.popleft(), _WRITE_AND_WAIT)
                if drop:
                    self._call(os.posix_fadvise, oldest, SPAN_BYTES, os.POSIX_FADV_DONTNEED)


class FileReading(Reading):
    """Each thread has a descriptor, since the kernel reads ahead for each descriptor."""

    request_bytes = REQUEST_BYTES

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._fd = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise failed("open", path, error) from None

    def read(self, offset: int, out: Bytes) -> None:
        done = 0
        while done < len(out):
            try:
                got = os.preadv(self._fd, [out[done:].data], offset + done)
            except OSError as error:
                raise failed("read", self._path, error) from None
            if not got:
                raise damaged(self._path, offset + done, f"the file ends {len(out) - done} or more bytes too soon")
            done += got

    def close(self) -> None:
        os.close(self._fd)
