"""Objects as file objects."""

import copy
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from dlio._native.columns import Bytes, Ints
from dlio._native.meter import Meter
from dlio._native.paths import ListedPaths, Paths
from dlio._native.reads import Reader
from dlio._native.throttle import Throttle
from dlio.errors import DlioError
from dlio.storage.metered_file import FileOpener, MeteredFile
from dlio.storage.objects.client import Check, ObjectClient

_LEAST_AHEAD_BYTES = 64 << 10
_MOST_AHEAD_BYTES = 8 << 20
_WINDOWS_KEPT = 4
# A kernel that hops from record to record gets nothing from this, and its caller then reads in blocks.
_NO_FILES = Reader(ListedPaths([]), 0, Throttle(0, 0), 0)


def check_of(paths: Paths, file: int, path: str) -> Check | None:
    """Return what refuses an answer that is not from the object that was indexed."""
    return partial(paths.objects.check, file, path) if paths.objects else None


class ObjectFile(MeteredFile):
    """Each read is one call of `fetch(offset, out)`."""

    def __init__(self, fetch: Callable[[int, Bytes], None], meter: Meter, file: int, path: str, size: int) -> None:
        super().__init__(_NO_FILES, meter, file, path, size)
        self._fetch = fetch

    def _read(self, offset: int, out: Bytes) -> None:
        try:
            self._fetch(offset, out)
        except DlioError as error:
            self.failures.append(copy.copy(error))
            raise


class ScannedObject(ObjectFile):
    """A scan makes many short reads, and a request takes as long as many kilobytes do. So this reads ahead."""

    def __init__(
        self, client: ObjectClient, path: str, size: int, meter: Meter, file: int = 0, transfer: int = 0
    ) -> None:
        super().__init__(self._from_windows, meter, file, path, size)
        self._client = client
        self._transfer = transfer
        self.check: Check | None = None
        self._windows: deque[tuple[int, Bytes]] = deque(maxlen=_WINDOWS_KEPT)
        self._ahead = _LEAST_AHEAD_BYTES
        self._end = -_MOST_AHEAD_BYTES

    def _from_windows(self, offset: int, out: Bytes) -> None:
        for start, window in reversed(self._windows):
            if start <= offset < start + len(window):
                held = window[offset - start :][: len(out)]
                out[: len(held)] = held
                offset += len(held)
                out = out[len(held) :]
        if not len(out):
            return
        onward = 0 <= offset - self._end <= max(self._ahead, 4 * _LEAST_AHEAD_BYTES)
        self._ahead = min(2 * self._ahead, _MOST_AHEAD_BYTES) if onward else _LEAST_AHEAD_BYTES
        self._end = min(offset + max(len(out), self._ahead), self.size)
        if len(out) >= self._ahead:
            self._get(offset, out)
            return
        start = max(0, min(offset, self.size - _LEAST_AHEAD_BYTES))  # an archive is read backwards from its end
        window = np.empty(self._end - start, np.uint8)
        self._get(start, window)
        self._windows.append((start, window))
        out[:] = window[offset - start :][: len(out)]

    def _get(self, offset: int, out: Bytes) -> None:
        for done in range(0, len(out), self._transfer or len(out)):
            part = out[done:][: self._transfer or None]
            self._client.read_into(self.path, offset + done, part, self.progress, self.check)
        self.meter.bytes_read += len(out)

    def other(self, path: str) -> MeteredFile | None:
        entry = self._client.entry(path, optional=True)
        if entry is None:
            return None
        other = ScannedObject(self._client, entry.path, entry.size, self.meter, self.file, self._transfer)
        other.progress = self.progress
        other.failures = self.failures
        return other

    def close(self) -> None:
        self._windows.clear()
        super().close()


class ObjectOpener(FileOpener):
    """Opens a dataset's objects off the clock."""

    def __init__(self, client: ObjectClient, paths: Paths, transfer_size: int | None) -> None:
        self._client = client
        self._paths = paths
        self._transfer_size = transfer_size or 0

    @property
    def retries(self) -> int:
        return self._client.retries

    def open(self, file: int, size: int, meter: Meter, progress: Callable[[], None] = lambda: None) -> MeteredFile:
        opened = ScannedObject(self._client, self._paths[file], size, meter, file, self._transfer_size)
        opened.progress = progress
        opened.check = check_of(self._paths, file, opened.path)
        return opened

    def close_files(self, files: Ints) -> None:
        """Nothing is open."""

    def stop(self) -> None:
        self._client.stop()

    def close(self) -> None:
        self._client.close()
