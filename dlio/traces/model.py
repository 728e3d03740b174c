"""A job's trace in memory: a table of events, and tables of the files and threads that they refer to.

Events and files are NumPy columns, so that no Python object stands for an event. An event takes 45 bytes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum, StrEnum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dlio.traces.account import Account

UNKNOWN = -1  # in place of a file, an offset, a size, flags or a batch's samples
WRITE_BACK = 0x100  # With the flags of a sync_file_range added, this is the advice that stands for that call.


class Op(IntEnum):
    """What an event is. The numbers are stored, so a new one goes at the end."""

    OPEN = 0  # `requested` has the flags, as `os.O_*` of the machine that reads the trace
    CLOSE = 1
    READ = 2  # `offset`, `requested` and `result` are bytes
    WRITE = 3
    SYNC = 4  # fsync and the like
    DATASYNC = 5
    STAT = 6  # by name: stat, access, readlink and the like; `offset` is the size that it found
    FSTAT = 7  # of an open file
    LIST = 8  # a folder's entries, with the time of all its calls; `result` counts them
    MKDIR = 9
    RMDIR = 10
    RENAME = 11  # `offset` is the file of the new name
    UNLINK = 12
    TRUNCATE = 13  # `offset` is the new size
    ALLOCATE = 14  # `requested` bytes at `offset`; `result` is fallocate's mode
    MMAP = 15  # `requested` bytes at `offset`; what is then read or written through the map is not seen
    ADVISE = 16  # `requested` bytes at `offset`; `result` is the advice, as `os.POSIX_FADV_*` or `WRITE_BACK`
    # The training loop's events have no file. `offset` numbers their loader within its process.
    EPOCH = 17  # the making of an iterator over a loader
    WAIT = 18  # the wait for a batch; `requested` counts its samples, and is 0 for the wait that finds the epoch's end
    # In dlio's own traces, a WAIT's `result` is the microseconds of CPU time that its process used meanwhile.
    STEP = 19  # from getting a batch to asking for the next; `requested` counts its samples


class Role(IntEnum):
    """What a file is to the job. The numbers are stored."""

    DATA = 0  # all that is none of the others: datasets, checkpoints, logs, and their folders
    CODE = 1  # modules, libraries, and what is installed with them
    SYSTEM = 2  # /proc, /etc, devices, shared memory and the like


class Lack(StrEnum):
    """What a trace cannot tell. Its columns then hold UNKNOWN or 0, or it has no such events."""

    REQUESTS = "requests"  # it has totals only
    DURATIONS = "durations"
    OFFSETS = "offsets"
    OPENS = "opens"
    METADATA = "metadata"  # stat, list and the like
    THREADS = "threads"  # a process's threads are as one
    FILE_SIZES = "file_sizes"
    BATCHES = "batches"  # WAIT and STEP


_BLOCK_EVENTS = 1 << 14
_EVENT_TYPES: dict[str, type[np.integer[Any]]] = {
    "start_ns": np.int64,
    "duration_ns": np.int64,
    "op": np.uint8,
    "thread": np.int32,
    "file": np.int32,
    "offset": np.int64,
    "requested": np.int64,
    "result": np.int32,
}


@dataclass
class Events:
    """Columns of one length. `Op` says what `offset`, `requested` and `result` mean for each kind of event."""

    start_ns: NDArray[np.int64]  # since the job began
    duration_ns: NDArray[np.int64]
    op: NDArray[np.uint8]
    thread: NDArray[np.int32]  # a place in `JobTrace.threads`
    file: NDArray[np.int32]  # a place in `JobTrace.files`
    offset: NDArray[np.int64]
    requested: NDArray[np.int64]
    result: NDArray[np.int32]  # minus errno if the call failed. Linux moves less than 2 GiB in one call.

    @classmethod
    def of(cls, count: int, **columns: ArrayLike) -> Self:
        """Return `count` events. A column may be one value for all, and is 0 if left out."""
        given = dict.fromkeys(_EVENT_TYPES, 0) | columns
        arrays: dict[str, Any] = {name: np.asarray(given[name], _EVENT_TYPES[name]) for name in given}
        return cls(**{name: array if array.ndim else np.full(count, array) for name, array in arrays.items()})

    @classmethod
    def joined(cls, parts: "Sequence[Events]") -> Self:
        """Return the events of `parts`, one after another."""
        parts = parts or [cls.of(0)]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in _EVENT_TYPES})

    def __len__(self) -> int:
        return len(self.op)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Self:
        return type(self)(**{column.name: getattr(self, column.name)[rows] for column in fields(self)})

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Yield each event's values as Python's numbers, in the order of the columns."""
        for block in self.blocks():
            yield from zip(*(getattr(block, name).tolist() for name in _EVENT_TYPES), strict=True)

    def blocks(self) -> Iterator[Self]:
        """Yield the events a few at a time, so that what is worked out from them takes little memory."""
        for first in range(0, len(self), _BLOCK_EVENTS):
            yield self[first : first + _BLOCK_EVENTS]

    def are(self, *ops: Op) -> NDArray[np.bool_]:
        """Return which events are of these kinds."""
        wanted = np.zeros(256, np.bool_)
        wanted[list(ops)] = True
        return wanted[self.op]

    def sort(self) -> None:
        """Order the events by their start. It goes column by column, which needs 16 more bytes for each event."""
        self.keep(np.argsort(self.start_ns, kind="stable"))

    def keep(self, rows: NDArray[Any]) -> None:
        """Become `self[rows]`, column by column, so that the events are never in memory twice."""
        for column in fields(self):
            setattr(self, column.name, getattr(self, column.name)[rows])


@dataclass
class Files:
    """Every path that an event names, once, whether it is a file, a folder or missing."""

    paths: Sequence[str]  # absolute, where the trace tells
    size: NDArray[np.int64]  # the largest that was seen
    flags: NDArray[np.int32]  # of all its opens together, as `os.O_*`
    role: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.paths)


# What a process did to a file in all. A file may have several such rows.
TOTALS = np.dtype(
    [
        ("file", np.int32),
        ("thread", np.int32),  # the process's main thread, or UNKNOWN in a sum over all ranks
        *((name, np.int64) for name in ("opens", "syncs", "reads", "bytes_read", "writes", "bytes_written")),
        ("read_extent", np.int64),  # where the furthest read ended
        ("write_extent", np.int64),
        ("seeking_reads", np.int64),  # that did not begin where the one before ended
        ("backward_reads", np.int64),  # that began before that place
        ("common_sizes", np.int64, 4),  # of reads and writes
        ("common_counts", np.int64, 4),
        ("reading_ns", np.int64),
        ("writing_ns", np.int64),
        *((name, np.int64) for name in ("first_read_ns", "last_read_ns", "first_write_ns", "last_write_ns")),
    ]
)


@dataclass(frozen=True)
class Thread:
    host: str
    rank: int  # 0 in a job of one rank. A loader's worker has the rank that started it.
    pid: int
    tid: int  # equal to `pid` in a process's main thread
    parent_pid: int = UNKNOWN


@dataclass
class JobTrace:
    """What a job did to its files, and when it waited for batches."""

    kind: str  # what wrote it: "dlio", "dftracer", "darshan" or "strace"
    events: Events  # in the order of their starts
    files: Files
    threads: list[Thread]
    lacks: frozenset[Lack] = frozenset()
    is_cut: bool = False  # the job went on after the trace's end
    notes: list[str] = field(default_factory=list)  # whole sentences, which every command shows as warnings
    account: Account | None = None  # of a trace that `dlio record` made
    totals: NDArray[Any] | None = None  # rows of `TOTALS`, if the tool counted apart from its events, as Darshan does

    def on_data(self) -> NDArray[np.bool_]:
        """Return which events are on a file whose role is DATA."""
        return np.append(self.files.role == Role.DATA, False)[self.events.file]  # UNKNOWN finds the last
