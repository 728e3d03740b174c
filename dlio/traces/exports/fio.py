"""A job's requests on its data as an iolog of version 3, which `fio --read_iolog` runs.

fio really writes where an iolog says. So a file that the job wrote is never named: a new one stands in for it.
"""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dlio._native.content import Content
from dlio.errors import NoRoomError, UsageError
from dlio.storage import open_backend
from dlio.storage.options import WriteOptions
from dlio.traces.model import Events, JobTrace, Lack, Op
from dlio.units import format_bytes
from dlio.workload.keys.storage import StorageKeys

_BLOCK_EVENTS = 1 << 14
_PIECE_BYTES = 1 << 20
_NAME_FOR_FIO = re.compile(rb"/[^\s:\\]{1,250}")  # It splits a line at blanks, and takes names of up to 256 bytes.
_ACTIONS = {Op.READ: "read", Op.WRITE: "write", Op.SYNC: "sync", Op.DATASYNC: "datasync"}


class StandIn(NamedTuple):
    """A file that is made for fio."""

    size: int  # of what is read from it; 0 for a link
    target: str | None  # of a link to a file whose own name fio cannot take


class Iolog:
    """The requests that fio can repeat, and the names that it is to use for their files."""

    def __init__(self, trace: JobTrace, *, keeps_paths: bool) -> None:
        if lacks := trace.lacks & {Lack.REQUESTS, Lack.OFFSETS}:
            raise UsageError(f"this trace has no {min(lacks)}, which an iolog needs.")
        events = trace.events
        moves = events.are(Op.READ, Op.WRITE) & (events.result > 0) & (events.offset >= 0) & trace.on_data()
        if not moves.any():
            raise UsageError("this trace has no reads or writes of data, so there is nothing for fio to run.")
        is_used = np.zeros(len(trace.files) + 1, np.bool_)
        is_used[events.file[moves]] = True
        others = events.are(Op.OPEN, Op.CLOSE, Op.SYNC, Op.DATASYNC) & (events.result >= 0) & is_used[events.file]
        self.events: Events = events[moves | others]
        reads = self.events[self.events.op == Op.READ]
        reach = np.zeros(len(trace.files), np.int64)
        np.maximum.at(reach, reads.file, reads.offset + reads.result)
        written = set(np.unique(self.events.file[self.events.op == Op.WRITE]).tolist())
        self.names: dict[int, str] = {}
        self.stand_ins: dict[int, StandIn] = {}
        for file in np.flatnonzero(is_used).tolist():
            path = trace.files.paths[file]
            if not keeps_paths or file in written or not _holds(path, reach[file]):
                self.stand_ins[file] = StandIn(int(reach[file]), None)
            elif _NAME_FOR_FIO.fullmatch(os.fsencode(path)):
                self.names[file] = path
            else:
                self.stand_ins[file] = StandIn(0, path)

    @property
    def stand_in_bytes(self) -> int:
        return sum(stand_in.size for stand_in in self.stand_ins.values())

    def make_stand_ins(self, folder: Path, show: Callable[[int], None], *, names_folder: bool) -> None:
        """Fill a new folder. `show` is told the bytes so far. Without `names_folder`, fio has to be run in it."""
        if names_folder and not _NAME_FOR_FIO.fullmatch(os.fsencode(folder / str(max(self.stand_ins)))):
            raise UsageError(f"fio cannot name files in {folder}. Give a short --folder, without blanks or colons.")
        if self.stand_in_bytes > shutil.disk_usage(folder).free:
            raise NoRoomError(f"{folder} has no room for {format_bytes(self.stand_in_bytes)}. Give another --folder.")
        content = Content(0)
        buffer = np.empty(_PIECE_BYTES, np.uint8)
        done = 0
        for file, (size, target) in self.stand_ins.items():
            path = folder / str(file)
            self.names[file] = str(path) if names_folder else path.name
            if target:
                path.symlink_to(target)
                continue
            with path.open("xb") as out:
                for offset in range(0, size, _PIECE_BYTES):
                    piece = buffer[: size - offset]
                    content.fill(piece, file, offset, size)
                    done += out.write(piece.data)
                    show(done)
        with closing(open_backend(str(folder), StorageKeys()).write_engine(WriteOptions(), None)) as engine:
            engine.flush(str(folder))  # fio evicts a file as it opens it, but cannot evict what is not yet written.

    def lines(self) -> Iterator[str]:
        """Yield the text in pieces. fio has one descriptor for a file, so opens that overlap become one."""
        names = self.names
        yield "fio version 3 iolog\n" + "".join(f"0 {name} add\n" for name in names.values())
        opens: Counter[int] = Counter()
        origin = int(self.events.start_ns[0])
        time = 0
        for first in range(0, len(self.events), _BLOCK_EVENTS):
            lines = []
            for start, _, op, _, file, offset, _, result in self.events[first : first + _BLOCK_EVENTS].rows():
                time = (start - origin) // 1000
                if op == Op.CLOSE:
                    if opens[file] == 1:
                        lines.append(f"{time} {names[file]} close\n")
                    opens[file] = max(0, opens[file] - 1)
                    continue
                if not opens[file]:
                    lines.append(f"{time} {names[file]} open\n")
                if op == Op.OPEN or not opens[file]:
                    opens[file] += 1
                if op != Op.OPEN:
                    lines.append(f"{time} {names[file]} {_ACTIONS[op]} {max(0, offset)} {result}\n")
            yield "".join(lines)
        yield "".join(f"{time} {names[file]} close\n" for file in +opens)


def _holds(path: str, size: int) -> bool:
    with suppress(OSError):
        return os.path.isabs(path) and os.path.isfile(path) and os.path.getsize(path) >= size
    return False
