"""One file, read with blocking calls that are counted like any other: for indexing, and for libraries."""

import copy
import io
import os
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths, Paths
from dlio._native.reads import Reader
from dlio._native.throttle import Throttle
from dlio.errors import DlioError, failed

_OTHER_DESCRIPTORS = 16


def most_open_files() -> int:
    """Return how many files an engine may keep open: half of what the process may have."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63, 2**20) // 2


def allow_open_files(threads: int) -> None:
    """Raise the soft limit, as far as the hard one, so that the other half has room for a file or socket a thread."""
    soft, hard = (limit % 2**63 for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    wanted = min(2 * (threads + _OTHER_DESCRIPTORS), hard)
    if wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class MeteredFile(io.RawIOBase):
    """A read-only file object for h5py and zipfile, with `read_at` for the formats' own scans."""

    def __init__(
        self, reader: Reader, meter: Meter, file: int, path: str, size: int, progress: Callable[[], None] = lambda: None
    ) -> None:
        """`progress` is called before each read."""
        self.progress = progress
        self.reader = reader
        self.meter = meter
        self.file = file
        self.path = path
        self.size = size
        # An object store notes its failed requests here, for `watched`. They are copies that are never raised: a
        # traceback would hold h5py's handle of this file in a cycle, and HDF5 would crash as it freed that at exit.
        self.failures: list[DlioError] = []
        self._position = 0

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise a request's failure, though a library has taken it for a damaged file, or for one of another kind."""
        try:
            yield
        except Exception:
            if not self.failures:
                raise
        if self.failures:
            raise copy.copy(self.failures[0])

    def _read(self, offset: int, out: Bytes) -> None:
        self.reader.read(np.array([[self.file, 0, len(out), offset, 0, 0]], np.int64), out, self.meter)

    def _fill(self, offset: int, out: Bytes) -> int:
        length = max(0, min(len(out), self.size - offset))
        self.progress()
        if length:
            self._read(offset, out[:length])
        return length

    def read_at(self, offset: int, length: int) -> Bytes:
        """Return `length` bytes, or as many as the file has from `offset` on."""
        out = np.empty(max(0, min(length, self.size - offset)), np.uint8)
        self._fill(offset, out)
        return out

    def other(self, path: str) -> "MeteredFile | None":
        """Return another file of the same store, if there is one. Its reads count with this one's."""
        try:
            size = os.stat(path).st_size
        except FileNotFoundError:
            return None
        except OSError as error:
            raise failed("find", path, error) from None
        return MeteredFile(Reader(ListedPaths([path]), 0, Throttle(0, 0), 0), self.meter, 0, path, size, self.progress)

    def readinto(self, buffer: Any) -> int:
        length = self._fill(self._position, np.frombuffer(buffer, np.uint8))
        self._position += length
        return length

    def read(self, size: int = -1, /) -> bytes:
        data = self.read_at(self._position, self.size if size < 0 else size).tobytes()
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class FileOpener:
    """Opens a dataset's files off the clock, to index or inspect them. This one reads a file system."""

    def __init__(self, paths: Paths, transfer_size: int | None) -> None:
        self._paths = paths
        self._reader = Reader(paths, transfer_size or 0, Throttle(0, 0), most_open_files())

    @property
    def retries(self) -> int:
        """The requests that failed and were made again."""
        return 0

    def open(self, file: int, size: int, meter: Meter, progress: Callable[[], None] = lambda: None) -> MeteredFile:
        return MeteredFile(self._reader, meter, file, self._paths[file], size, progress)

    def close_files(self, files: Ints) -> None:
        self._reader.close(files)

    def stop(self) -> None:
        """Cut short the reads that are under way. Any thread may call this."""
        self._reader.stop()

    def close(self) -> None:
        self._reader.close()
