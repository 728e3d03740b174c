"""Gathers the events of another tool's trace into a `JobTrace`, and finds the ranks among its processes."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dlio.traces.model import UNKNOWN, Events, Files, JobTrace, Lack, Thread
from dlio.traces.roles import roles_of

LARGEST_TRANSFER = 0x7FFFF000  # Linux moves no more bytes in one call, and an event holds no more.
_ROWS_AT_ONCE = 1 << 15
_LAUNCHER = re.compile(
    r"(^|[/ ])(mpiexec[.\w]*|mpirun[.\w]*|hydra_pmi_proxy|orte(d|run)|prte(d|run)|srun|slurmstepd|palsd|flux-shell"
    r"|torchrun|torch\.distributed\.(run|launch)|deepspeed(\.launcher\.launch)?|accelerate|horovodrun)( |$)"
)


@dataclass(eq=False)
class Process:
    host: str
    pid: int
    parent: "Process | None" = None
    command: str | None = None  # None if it never ran another program than its parent's
    rank: int | None = None  # None unless the trace tells

    @property
    def is_launcher(self) -> bool:
        process = self
        while process.command is None and process.parent:
            process = process.parent
        return bool(_LAUNCHER.search(" ".join((process.command or "").split()[:4])))

    @property
    def head_of_rank(self) -> "Process":
        """The first process of its rank: one whose rank is told, one that a launcher started, or one with no parent."""
        process = self
        while process.rank is None and process.parent and (process.is_launcher or not process.parent.is_launcher):
            process = process.parent
        return process

    def adopt(self, child: "Process") -> None:
        """Become a process's parent, unless a reused pid would make it its own ancestor."""
        ancestor: Process | None = self
        while ancestor and ancestor is not child:
            ancestor = ancestor.parent
        if not ancestor:
            child.parent = self


def _ranks(processes: list[Process]) -> list[int]:
    """Return each process's rank. Ranks that the trace does not tell take the free numbers, and launchers have 0."""
    heads = [process.head_of_rank for process in processes]
    told = {head.rank for head in heads}
    free = (rank for rank in range(len(heads) + len(told)) if rank not in told)
    numbers = {head: head.rank for head in heads if head.rank is not None}
    for head in heads:
        if head not in numbers:
            numbers[head] = 0 if head.is_launcher else next(free)
    return [numbers[head] for head in heads]


class PackedPaths(Sequence[str]):
    """Paths without an object each. A million strings would keep the memory of the readers' tables from being freed."""

    def __init__(self) -> None:
        self._text = bytearray()
        self._starts = array("q")
        self._lengths = array("i")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, file: Any) -> Any:
        if isinstance(file, slice):
            return [self[one] for one in range(len(self))[file]]
        start = self._starts[file]
        return self._text[start : start + self._lengths[file]].decode("utf-8", "surrogatepass")

    def __setitem__(self, file: int, path: str) -> None:
        self._starts[file] = len(self._text)
        self._text += path.encode("utf-8", "surrogatepass")
        self._lengths[file] = len(self._text) - self._starts[file]

    def append(self, path: str) -> None:
        self._starts.append(0)
        self._lengths.append(0)
        self[-1] = path


class TraceBuilder:
    """Takes events in any order, with times on any one clock."""

    def __init__(self) -> None:
        empty = Events.of(0)
        self._columns = {field.name: array(getattr(empty, field.name).dtype.char) for field in fields(Events)}
        self._rows: list[tuple[int, ...]] = []
        self.paths = PackedPaths()
        self.sizes = array("q")
        self.flags = array("i")
        self._threads: list[tuple[Process, int]] = []
        self.origin_ns = 0  # when the job began. It is the first event's start once the trace is finished.

    def add_file(self, path: str) -> int:
        self.paths.append(path)
        self.sizes.append(UNKNOWN)
        self.flags.append(0)
        return len(self.paths) - 1

    def add_thread(self, process: Process, tid: int) -> int:
        self._threads.append((process, tid))
        return len(self._threads) - 1

    def add(self, *row: int) -> None:
        """Add an event, as the values of the columns of `Events`. A later call may raise OverflowError for it."""
        self._rows.append(row)
        if len(self._rows) == _ROWS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        rows = self._rows
        self._rows = []
        if rows:
            table = np.array(rows, np.int64)
            self.extend(Events.of(len(rows), **dict(zip(self._columns, table.T, strict=True))))

    def extend(self, events: Events) -> None:
        for name, column in self._columns.items():
            column.frombytes(getattr(events, name).tobytes())

    def finish(self, kind: str, lacks: set[Lack], *, is_cut: bool, notes: list[str]) -> JobTrace:
        self.flush()
        columns: dict[str, Any] = {name: np.frombuffer(one, one.typecode) for name, one in self._columns.items()}
        events = Events(**columns)
        columns.clear()  # Sorting must be able to free each column.
        self._columns.clear()
        events.sort()
        if len(events) and not self.origin_ns:
            self.origin_ns = int(events.start_ns[0])
        events.start_ns -= self.origin_ns
        files = Files(self.paths, np.array(self.sizes, np.int64), np.array(self.flags, np.int32), roles_of(self.paths))
        ranks = _ranks([process for process, _ in self._threads])
        threads = [
            Thread(process.host, rank, process.pid, tid, process.parent.pid if process.parent else UNKNOWN)
            for (process, tid), rank in zip(self._threads, ranks, strict=True)
        ]
        return JobTrace(kind, events, files, threads, frozenset(lacks), is_cut, notes)
