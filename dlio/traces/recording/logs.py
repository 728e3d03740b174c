"""Reads one of the logs that a job's processes write. `_native/recorder/log.c` describes them."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from dlio._native.columns import Bytes
from dlio._native.recorded_rows import ROW_BYTES

_VERSION = 1
_BUFFER_START = 272
_BUFFER_ROWS = 4096
_BUFFER_END = _BUFFER_START + _BUFFER_ROWS * ROW_BYTES
_FLUSHED_START = 256 << 10

_HEADER = np.dtype(
    [
        *((name, "i4") for name in ("version", "pid", "parent_pid", "rank", "ranks", "unseen")),
        *((name, "i8") for name in ("unix_minus_monotonic_ns", "rows", "flushed_rows", "lost_rows")),
        *((name, "i8") for name in ("other_bytes_read", "began_ns", "sampled_ns", "cpu_ns", "core_wait_ns")),
        ("host", "S72"),
    ]
)


def _flushed_rows(descriptor: int) -> int:
    return int(np.frombuffer(os.pread(descriptor, _HEADER.itemsize, 0), _HEADER)["flushed_rows"][0])


class Log:
    """A log as it was when this was made. Its process may be alive, and adding to it."""

    def __init__(self, path: Path) -> None:
        """Raise ValueError if the process could not write the log's beginning."""
        self.path = path
        headers = np.fromfile(path, _HEADER, 1)
        size = path.stat().st_size
        if size < _BUFFER_END or not len(headers) or headers["version"][0] != _VERSION:
            raise ValueError(path)
        self.header: dict[str, Any] = dict(zip(_HEADER.names or (), headers[0].item(), strict=True))
        self.host = os.fsdecode(self.header["host"])
        self.pid: int = self.header["pid"]
        # A host that has crashed may have stored the header and not all the rows.
        stored = max(0, size - _FLUSHED_START) // ROW_BYTES
        buffered = self.header["rows"] - self.header["flushed_rows"]
        self.is_whole: bool = 0 <= self.header["flushed_rows"] <= stored and 0 <= buffered <= _BUFFER_ROWS
        self.count: int = self.header["rows"] if self.is_whole else stored

    def rows(self, start: int, stop: int) -> Bytes:
        stop = min(stop, self.count)
        data = np.zeros((stop - start) * ROW_BYTES, np.uint8)
        with self.path.open("rb", buffering=0) as file:
            while True:
                flushed = _flushed_rows(file.fileno()) if self.is_whole else stop
                split = (min(max(flushed, start), stop) - start) * ROW_BYTES
                os.preadv(file.fileno(), [data[:split].data], _FLUSHED_START + start * ROW_BYTES)
                os.preadv(file.fileno(), [data[split:].data], _BUFFER_START + max(0, start - flushed) * ROW_BYTES)
                # If a living process has flushed its buffer meanwhile, later rows may have taken the place of these.
                if flushed >= stop or _flushed_rows(file.fileno()) == flushed:
                    return data
