"""Reads strace's output. It follows each process's descriptors, since a `read` shows neither a path nor an offset."""

import codecs
import errno
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dlio.errors import UsageError
from dlio.traces.building import LARGEST_TRANSFER, Process, TraceBuilder
from dlio.traces.model import UNKNOWN, JobTrace, Lack, Op
from dlio.traces.strace_lines import (
    BEGINS_CLONE,
    CLONES,
    EXITED,
    KILLED,
    USUAL_COMMAND,
    Call,
    CallsOfFile,
    is_strace,
    jobs_among,
    merged,
)
from dlio.traces.text_lines import text_head
from dlio.units import plural

_DESCRIPTOR = re.compile(rb"(\d{1,9})(?:<([^<>]*))?")
_STRING = rb'"((?:[^"\\]|\\.)*)"'
_PATH = re.compile(rb"(?:(AT_FDCWD|\d{1,9})(?:<([^>]*)>)?, )?" + _STRING)
_SIZE = re.compile(rb"S_IFREG.*?\bstx?_size=(\d{1,18})")
_VECTOR_LENGTH = re.compile(rb"iov_len=(\d{1,12})")
_ENTRIES = re.compile(rb"/\* (\d{1,9}) entries \*/")
_FILE = rb"(\d{1,9}(?:<.*?>)?)"
_PLACE = rb"(?:NULL|\[(\d{1,18})\](?: => \[\d+\])?)"  # With NULL, the descriptor's own offset is used.
_SEND = re.compile(rb"%s, %s, %s, (\d+)$" % (_FILE, _FILE, _PLACE))
_COPY = re.compile(rb"%s, %s, %s, %s, (\d+), [^,]*$" % (_FILE, _PLACE, _FILE, _PLACE))
_FALLOCATE_MODES = {b"KEEP_SIZE": 1, b"PUNCH_HOLE": 2, b"COLLAPSE_RANGE": 8, b"ZERO_RANGE": 16, b"INSERT_RANGE": 32}
_MAP = re.compile(rb"[^,]*, (\d{1,18}), [^,]*, [^,]*, (\d.*), (0x[\da-f]{1,15}|\d{1,18})$")


def recognises(path: Path, head: bytes) -> bool:
    return is_strace(text_head(head))


def _unescaped(text: bytes) -> str:
    return os.fsdecode(codecs.escape_decode(text)[0] if b"\\" in text else text)


@functools.lru_cache(maxsize=256)
def _open_flags(text: bytes) -> int:
    return sum({getattr(os, name.decode(), 0) for name in re.findall(rb"\bO_[A-Z]+", text)})


@dataclass(slots=True)
class _OpenFile:
    """What one or more descriptors refer to."""

    file: int
    shown_as: bytes | None  # by -y
    flags: int | None  # None if the trace lacks its open
    offset: int = 0
    is_closed: bool = False
    entries: int = 0  # of a folder, in its listing so far


@dataclass
class _Task:
    """A thread. Those of one process share all but `thread`."""

    thread: int
    process: Process
    descriptors: dict[int, _OpenFile] = field(default_factory=dict)
    folder: list[str] = field(default_factory=lambda: [""])
    has_parent: bool = True  # False if the trace lacks the call that made it


class _Job:
    """Adds the calls of one run of strace to a trace."""

    def __init__(self, builder: TraceBuilder, file_numbers: dict[int, int]) -> None:
        self._builder = builder
        self._file_numbers = file_numbers
        self._tasks: dict[int, _Task] = {}
        self._first: _Task | None = None
        self._cloning: dict[int, Call] = {}  # by the parent's tid
        self._latest: dict[int, _OpenFile] = {}  # by descriptor, in any process
        self.ops: set[Op] = set()
        self.has_durations = False
        self.has_ended = False
        self.has_cloned = False
        self.has_children = False
        self.unknown_calls: Counter[str] = Counter()  # whose arguments were not understood

    def take(self, call: Call) -> None:
        task = self._tasks.get(call.tid) or self._new_task(call.tid)
        self.has_children |= task is not self._first
        try:
            _HANDLERS[call.name](self, task, call)
        except (ValueError, IndexError):
            if not call.error:  # Of a call that failed, strace often shows only addresses.
                self.unknown_calls[call.name.decode()] += 1

    # Threads and processes

    def _new_task(self, tid: int) -> _Task:
        first = self._first
        if self._cloning:
            parent = next(iter(self._cloning))
            return self._spawn(self._tasks[parent], self._cloning.pop(parent), tid)
        if first and (not tid or (self.has_cloned and not first.process.pid)):
            first.process.pid = first.process.pid or tid  # On standard error, it is named only while there are others.
            task = first
        else:
            process = Process("", tid, first.process if first else None)
            task = _Task(self._builder.add_thread(process, tid), process, has_parent=not first)
        self._first = first or task
        self._tasks[tid] = task
        return task

    def _spawn(self, parent: _Task, call: Call, tid: int) -> _Task:
        if b"CLONE_THREAD" in call.arguments:
            task = _Task(0, parent.process, parent.descriptors, parent.folder)
        else:
            task = _Task(0, Process("", tid, parent.process), parent.descriptors.copy(), parent.folder.copy())
        task.thread = self._builder.add_thread(task.process, tid)
        self._tasks[tid] = task
        return task

    def _begin_clone(self, task: _Task, call: Call) -> None:
        self._cloning[call.tid] = call
        self.has_cloned = True

    def _clone(self, task: _Task, call: Call) -> None:
        self._cloning.pop(call.tid, None)
        self.has_cloned = True
        if call.result > 0 and call.result not in self._tasks:
            self._spawn(task, call, call.result)

    def _execute(self, task: _Task, call: Call) -> None:
        if not call.error:
            words = re.findall(_STRING, call.arguments)
            task.process.command = " ".join(map(_unescaped, words[:1] + words[2:]))  # The second repeats the program.
            for number, opened in list(task.descriptors.items()):
                if (opened.flags or 0) & os.O_CLOEXEC and number > 2:
                    del task.descriptors[number]

    def _end(self, task: _Task, call: Call) -> None:
        self.has_ended |= task is self._first and call.name != KILLED
        if call.name != b"exit_group":
            del self._tasks[call.tid]
            self._cloning.pop(call.tid, None)

    # Paths and descriptors

    def _file(self, path: str) -> int:
        number = self._file_numbers.get(hash(path))  # As keys, millions of paths would take too much memory.
        if number is None or self._builder.paths[number] != path:
            number = self._builder.add_file(path)
            self._file_numbers[hash(path)] = number
        return number

    def _path(self, task: _Task, found: re.Match[bytes] | None) -> str:
        if not found:
            raise ValueError
        descriptor, shown, name = found.groups()
        folder = task.folder[0]
        if shown:
            folder = _unescaped(shown)
        elif descriptor and descriptor.isdigit() and (opened := task.descriptors.get(int(descriptor))):
            folder = self._builder.paths[opened.file]
        return os.path.normpath(os.path.join(folder, _unescaped(name)))

    def _opened(self, task: _Task, arguments: bytes) -> _OpenFile | None:
        """Return the file of the descriptor that the arguments begin with, unless it is a pipe or the like."""
        found = _DESCRIPTOR.match(arguments)
        if not found:
            return None
        number = int(found[1])
        shown = found[2]
        opened = task.descriptors.get(number)
        if opened and opened.shown_as == shown:
            return opened
        # Where no call tells whose descriptors a thread shares, it has those that any other thread has open.
        if not task.has_parent and (other := self._latest.get(number)) and other.shown_as == shown:
            return None if other.is_closed and not shown else other
        if not shown or not (path := _unescaped(shown)).startswith("/"):
            return None
        task.descriptors[number] = _OpenFile(self._file(path), shown, None)
        return task.descriptors[number]

    def _add(self, op: Op, task: _Task, call: Call, file: int, offset: int = 0, requested: int = 0) -> None:
        result = -getattr(errno, call.error.decode(), errno.EIO) if call.error else min(call.result, LARGEST_TRANSFER)
        self.has_durations |= call.duration_ns is not None
        self.ops.add(op)
        self._builder.add(call.start_ns, call.duration_ns or 0, op, task.thread, file, offset, requested, result)

    def _note_size(self, file: int, size: int) -> None:
        self._builder.sizes[file] = max(self._builder.sizes[file], size)

    # The calls

    def _open(self, task: _Task, call: Call) -> None:
        found = _PATH.match(call.arguments)
        shown = call.result_path and call.result_path.partition(b"<")[0]
        file = self._file(_unescaped(shown) if shown else self._path(task, found))
        flags = _open_flags(call.arguments[found.end() :] if found else b"")
        if call.name == b"creat":
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        self._add(Op.OPEN, task, call._replace(result=0), file, 0, flags)
        if not call.error:
            self._builder.flags[file] |= flags
            end = max(self._builder.sizes[file], 0) if flags & os.O_APPEND else 0
            task.descriptors[call.result] = _OpenFile(file, shown, flags, end)
            self._latest[call.result] = task.descriptors[call.result]

    def _close(self, task: _Task, call: Call) -> None:
        if opened := self._opened(task, call.arguments):
            self._add(Op.CLOSE, task, call, opened.file)
            opened.is_closed = True
        task.descriptors.pop(int(call.arguments.partition(b"<")[0]), None)

    def _duplicate(self, task: _Task, call: Call) -> None:
        if not call.error and (call.name != b"fcntl" or b", F_DUPFD" in call.arguments):
            if opened := self._opened(task, call.arguments):
                task.descriptors[call.result] = opened
            else:
                task.descriptors.pop(call.result, None)

    def _seek(self, task: _Task, call: Call) -> None:
        if not call.error and (opened := self._opened(task, call.arguments)):
            opened.offset = call.result
            if call.arguments.endswith(b", 0, SEEK_END"):
                self._note_size(opened.file, call.result)

    def _transfer(self, task: _Task, call: Call) -> None:
        opened = self._opened(task, call.arguments)
        if not opened:
            return
        name = call.name
        arguments = call.arguments.rpartition(b", ")[0] if name.endswith(b"v2") else call.arguments
        offset = UNKNOWN
        if name.startswith(b"p"):
            arguments, _, last = arguments.rpartition(b", ")
            offset = int(last[:18])
        if b"v" in name:  # strace cuts a long list short
            requested = max(sum(map(int, _VECTOR_LENGTH.findall(arguments))), call.result)
        else:
            requested = int(arguments.rpartition(b", ")[2][:18])
        if offset == UNKNOWN:
            offset = opened.offset
            opened.offset = min(offset + max(call.result, 0), 1 << 62)
            if opened.flags is None and not call.result:  # The next read is of an open that the trace lacks too.
                opened.offset = 0
        self._add(Op.READ if b"read" in name else Op.WRITE, task, call, opened.file, offset, requested)

    def _copy(self, task: _Task, call: Call) -> None:
        """A copy within the kernel is a read and a write, which share its time."""
        if found := _SEND.match(call.arguments):
            target, source, source_at, count = found.groups()
            target_at = None
        elif found := _COPY.match(call.arguments):
            source, source_at, target, target_at, count = found.groups()
        else:
            raise ValueError
        half = call._replace(duration_ns=call.duration_ns and call.duration_ns // 2)
        later = half._replace(start_ns=call.start_ns + (half.duration_ns or 0))
        for op, part, descriptor, at in ((Op.READ, half, source, source_at), (Op.WRITE, later, target, target_at)):
            if not call.error and (opened := self._opened(task, descriptor)):
                offset = int(at) if at else opened.offset
                if not at:
                    opened.offset = min(offset + max(call.result, 0), 1 << 62)
                self._add(op, task, part, opened.file, offset, min(int(count[:20]), LARGEST_TRANSFER))

    def _allocate(self, task: _Task, call: Call) -> None:
        if opened := self._opened(task, call.arguments):
            _, names, offset, length = call.arguments.rsplit(b", ", 3)
            mode = sum(bit for name, bit in _FALLOCATE_MODES.items() if name in names)
            self._add(Op.ALLOCATE, task, call._replace(result=mode), opened.file, int(offset[:18]), int(length[:18]))

    def _on_descriptor(self, task: _Task, call: Call) -> None:
        op = _ON_DESCRIPTORS[call.name]
        if opened := self._opened(task, call.arguments):
            size = int(call.arguments.rpartition(b", ")[2][:18]) if op == Op.TRUNCATE else 0
            self._add(op, task, call, opened.file, size)

    def _list(self, task: _Task, call: Call) -> None:
        """A folder's listing is one event, at the call that finds its end."""
        opened = self._opened(task, call.arguments)
        if opened and call.result > 0:
            found = _ENTRIES.search(call.arguments)
            opened.entries += int(found[1]) if found else call.arguments.count(b"d_ino=")
        elif opened:
            self._add(Op.LIST, task, call._replace(result=opened.entries), opened.file)
            opened.entries = 0

    def _stat(self, task: _Task, call: Call) -> None:
        found = _PATH.match(call.arguments)
        if found and found[3]:
            file = self._file(self._path(task, found))
            self._add(Op.STAT, task, call._replace(result=0), file)
        elif opened := self._opened(task, call.arguments):
            file = opened.file
            self._add(Op.FSTAT, task, call, file)
        else:
            return
        if size := _SIZE.search(call.arguments):
            self._note_size(file, int(size[1]))

    def _on_path(self, task: _Task, call: Call) -> None:
        op = Op.RMDIR if call.arguments.endswith(b"AT_REMOVEDIR") else _ON_PATHS[call.name]
        files = [self._file(self._path(task, found)) for found in _PATH.finditer(call.arguments)]
        self._add(op, task, call, files[0], files[1] if op == Op.RENAME else 0)

    def _map(self, task: _Task, call: Call) -> None:
        if (found := _MAP.match(call.arguments)) and (opened := self._opened(task, found[2])):
            self._add(Op.MMAP, task, call, opened.file, int(found[3], 0), int(found[1]))

    def _change_folder(self, task: _Task, call: Call) -> None:
        if call.error:
            return
        if call.name == b"chdir":
            task.folder[0] = self._path(task, _PATH.match(call.arguments))
        elif opened := self._opened(task, call.arguments):
            task.folder[0] = self._builder.paths[opened.file]


_ON_DESCRIPTORS = {b"fsync": Op.SYNC, b"fdatasync": Op.DATASYNC, b"ftruncate": Op.TRUNCATE}
_ON_PATHS = (
    dict.fromkeys((b"mkdir", b"mkdirat"), Op.MKDIR)
    | dict.fromkeys((b"unlink", b"unlinkat"), Op.UNLINK)
    | dict.fromkeys((b"rename", b"renameat", b"renameat2"), Op.RENAME)
    | {b"rmdir": Op.RMDIR}
)
_HANDLERS: dict[bytes, Callable[[_Job, _Task, Call], None]] = {
    name: handler
    for handler, names in {
        _Job._begin_clone: [BEGINS_CLONE],
        _Job._clone: CLONES,
        _Job._execute: [b"execve"],
        _Job._end: [EXITED, KILLED, b"exit_group"],
        _Job._open: b"open openat openat2 creat".split(),
        _Job._close: [b"close"],
        _Job._duplicate: b"dup dup2 dup3 fcntl".split(),
        _Job._seek: [b"lseek"],
        _Job._transfer: b"read pread64 readv preadv preadv2 write pwrite64 writev pwritev pwritev2".split(),
        _Job._copy: b"sendfile copy_file_range splice".split(),
        _Job._allocate: [b"fallocate"],
        _Job._on_descriptor: _ON_DESCRIPTORS,
        _Job._list: [b"getdents64"],
        _Job._stat: b"stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat".split(),
        _Job._on_path: _ON_PATHS,
        _Job._map: [b"mmap"],
        _Job._change_folder: [b"chdir", b"fchdir"],
    }.items()
    for name in names
}


def read(paths: Sequence[Path]) -> JobTrace:
    """Read the output of one or more runs of strace. Each run is a rank, or else each child of a launcher in it."""
    builder = TraceBuilder()
    file_numbers: dict[int, int] = {}
    ops: set[Op] = set()
    notes = []
    has_durations = False
    is_cut = False
    for group in jobs_among(paths):
        files = [CallsOfFile(path, _HANDLERS) for path in group]
        job = _Job(builder, file_numbers)
        for call in merged(files):
            job.take(call)
        max(files, key=lambda file: file.has_times).check()
        ops |= job.ops
        has_durations |= job.has_durations
        if not job.has_ended or any(file.lines.ends_early for file in files):
            is_cut = True
            notes.append(f"{group[0]} is cut: it does not show the job's own exit. It is used as far as it goes.")
        if unknown := job.unknown_calls:
            calls = f"{plural(unknown.total(), 'call')} ({', '.join(unknown)})"
            notes.append(f"{group[0]} has arguments that dlio cannot read in {calls}. Those are left out.")
        if job.has_cloned and not job.has_children:
            notes.append(f"The job started threads or processes, which {group[0]} lacks. Give strace -f.")
        if job.ops and not any(file.has_fractions for file in files):
            notes.append(f"{group[0]} has times in whole seconds, too coarse to show a step. Give strace -ttt.")
    if not ops & {Op.READ, Op.WRITE, Op.MMAP}:
        raise UsageError(f"{paths[0]} shows no read or write whose file is known. Record with {USUAL_COMMAND}.")
    file_numbers.clear()
    needs = {Lack.OPENS: Op.OPEN in ops, Lack.METADATA: Op.STAT in ops, Lack.DURATIONS: has_durations}
    lacks = {Lack.BATCHES, *(lack for lack, is_met in needs.items() if not is_met)}
    return builder.finish("strace", lacks, is_cut=is_cut, notes=notes)
