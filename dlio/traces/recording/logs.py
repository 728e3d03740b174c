"""Reads one of the logs that a job's processes write. `_native/recorder/log.c` describes them."""

import os
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any]

_VERSION = 1
_BUFFER_START = 272
_FLUSHED_START = 128 << 10
_TEXT_BYTES = 44
_LONGEST_NAME_ROWS = 200

_HEADER = np.dtype(
    [
        *((name, "i4") for name in ("version", "pid", "parent_pid", "rank", "ranks", "unseen")),
        *((name, "i8") for name in ("unix_minus_monotonic_ns", "rows", "flushed_rows", "lost_rows")),
        *((name, "i8") for name in ("other_bytes_read", "began_ns", "sampled_ns", "cpu_ns", "core_wait_ns")),
        ("host", "S72"),
    ]
)
ROW = np.dtype(
    {
        "names": ["start_ns", "duration_ns", "file", "offset", "requested", "result", "tag", "op"],
        "formats": ["i8", "i8", "u8", "i8", "i8", "i4", "u4", "u1"],
        "offsets": [0, 8, 16, 24, 32, 40, 44, 44],  # `op` is the low byte of `tag`
    }
)


class Note(IntEnum):
    """The `op` of a row that is no event."""

    NAME = 128  # `file` is the hash of a path of `requested` bytes, which the next rows hold
    TEXT = 129
    SIZE = 130  # `offset` is the size of `file`
    PROGRAM = 131  # `file` is about to be run
    RANK = 132  # `offset` is the rank that torch.distributed gave this process


class Log:
    """A log as it was when this was made. Its process may be alive, and adding to it."""

    def __init__(self, path: Path) -> None:
        """Raise ValueError if the process could not write the log's beginning."""
        self.path = path
        size = path.stat().st_size
        headers = np.fromfile(path, _HEADER, 1)
        if size < _FLUSHED_START or headers["version"][0] != _VERSION:
            raise ValueError(path)
        self.header: dict[str, Any] = dict(zip(_HEADER.names or (), headers[0].item(), strict=True))
        self.host = os.fsdecode(self.header["host"])
        self.pid: int = self.header["pid"]
        # A host that has crashed may have stored the header and not all the rows.
        stored = (path.stat().st_size - _FLUSHED_START) // ROW.itemsize
        self.is_whole: bool = stored >= self.header["flushed_rows"]
        self.count: int = self.header["rows"] if self.is_whole else stored

    def rows(self, start: int, stop: int) -> Rows:
        stop = min(stop, self.count)
        data = np.zeros((stop - start) * ROW.itemsize, np.uint8)
        with self.path.open("rb", buffering=0) as file:
            flushed = int(np.frombuffer(file.read(_HEADER.itemsize), _HEADER)["flushed_rows"][0])
            split = (min(max(flushed, start), stop) - start) * ROW.itemsize
            os.preadv(file.fileno(), [data[:split].data], _FLUSHED_START + start * ROW.itemsize)
            os.preadv(file.fileno(), [data[split:].data], _BUFFER_START + max(0, start - flushed) * ROW.itemsize)
        return data.view(ROW)

    def add_names(self, start: int, stop: int, names: dict[int, bytes]) -> Rows:
        """Return some rows, and add the paths whose names begin in them to `names`, by their hashes."""
        rows = self.rows(start, stop + _LONGEST_NAME_ROWS)
        places = np.flatnonzero(rows["op"][: stop - start] == Note.NAME)
        hashes, firsts = np.unique(rows["file"][places], return_index=True)
        texts = rows.view(np.uint8).reshape(-1, ROW.itemsize)[:, :_TEXT_BYTES]
        for file, place in zip(hashes.tolist(), places[firsts].tolist(), strict=True):
            if file not in names:
                length = int(rows["requested"][place])
                names[file] = texts[place + 1 : place + 2 + length // _TEXT_BYTES].tobytes()[:length]
        return rows[: stop - start]
