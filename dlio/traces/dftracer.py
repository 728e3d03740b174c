"""Reads DFTracer's `.pfw` files: a JSON event on each line, with names given by hashes."""

import errno
import functools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json  # It takes half the time of `json.loads` for such a line.

from dlio.errors import UsageError
from dlio.traces.building import LARGEST_TRANSFER, Process, TraceBuilder
from dlio.traces.dftracer_loop import LoopSpans, mark_of
from dlio.traces.model import UNKNOWN, JobTrace, Lack, Op
from dlio.traces.text_lines import TextLines, text_head
from dlio.units import plural

_FIRST_EVENT = re.compile(rb'\s*\[?\s*\{.*"cat": ?"(dftracer|POSIX|STDIO)"', re.S)
_RANK_IN_NAME = re.compile(r"-(\d{1,9})-of-(\d{1,9})\b")
_SPAN = ("X", 1)  # Version 2 numbers the phases.
_METADATA = ("M", 4)
_NS_A_UNIT = {"NS": 1, "US": 10**3, "MS": 10**6, "SEC": 10**9}
_SEEKS = ("lseek", "fseek", "fseeko")
_OPS = {
    name: op
    for op, names in {
        Op.OPEN: "open openat creat fopen",
        Op.CLOSE: "close fclose",
        Op.READ: "read pread readv preadv fread",
        Op.WRITE: "write pwrite writev pwritev fwrite",
        Op.SYNC: "fsync",
        Op.DATASYNC: "fdatasync",
        Op.STAT: "stat lstat xstat lxstat statx fstatat access faccessat readlink",
        Op.FSTAT: "fstat fxstat",
        Op.LIST: "opendir",
        Op.MKDIR: "mkdir",
        Op.RMDIR: "rmdir",
        Op.RENAME: "rename",
        Op.UNLINK: "unlink remove",
        Op.TRUNCATE: "truncate ftruncate",
        Op.MMAP: "mmap",
    }.items()
    for name in names.split()
}
_MODES = {"r": os.O_RDONLY, "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC, "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND}

_Json = dict[str, Any]


def recognises(path: Path, head: bytes) -> bool:
    text = text_head(head)
    is_named = path.name.endswith((".pfw", ".pfw.gz")) and text.strip() in (b"", b"[")  # of a process that was killed
    return is_named or bool(_FIRST_EVENT.match(text))


_mark_of = functools.lru_cache(maxsize=1024)(mark_of)


class _Reader:
    """Adds the events of one job's files to a trace."""

    def __init__(self) -> None:
        self.builder = TraceBuilder()
        self.files: dict[Any, int] = {}  # by hash, or in early versions by name
        self._strings: dict[Any, str] = {}  # hosts and commands, by hash
        self._processes: dict[tuple[Any, int], Process] = {}
        self._threads: dict[tuple[Any, int, int], tuple[int, Process]] = {}
        self._parents: dict[Process, tuple[Any, int]] = {}
        self._commands: dict[Process, Any] = {}
        self._loops: dict[Process, LoopSpans] = defaultdict(LoopSpans)
        # Where the next `read` of an open file begins, by the file and by its thread, and also by its process.
        self._offsets: dict[tuple[int, int | Process], list[int]] = {}
        self._first_of_file: Process | None = None
        self._unit_ns = _NS_A_UNIT["US"]
        self._unended: set[Process] = set()
        self.ops: set[Op] = set()
        self.nameless_reads = 0
        self.is_cut = False

    def read_file(self, path: Path) -> list[str]:
        """Return notes on what could not be read."""
        self._first_of_file = None
        self._unit_ns = _NS_A_UNIT["US"]
        lines = TextLines(path)
        bad_lines = []
        number = 0
        for number, line in enumerate(lines, 1):
            if text := line.strip(b"[], \t\0"):
                try:
                    self._take(from_json(text))
                except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
                    bad_lines.append(number)
                    del bad_lines[1000:-1]
        self.builder.flush()
        if self._first_of_file and self._first_of_file.rank is None and (named := _RANK_IN_NAME.search(path.name)):
            self._first_of_file.rank = int(named[1])
        notes = []
        if bad_lines[-1:] == [number] or lines.ends_early:
            self.is_cut = True
            bad_lines = [bad for bad in bad_lines if bad != number]
            notes.append(f"{path} is cut at line {number:,}. It is used as far as it goes.")
        if bad_lines:
            notes.append(f"{path} has lines that are no events, first line {bad_lines[0]:,}. They are left out.")
        return notes

    def _thread(self, event: _Json, arguments: _Json) -> tuple[int, Process]:
        key = (arguments.get("hhash") or arguments.get("hostname"), event["pid"], event["tid"])
        if key not in self._threads:
            host, pid, tid = key
            process = self._processes.setdefault((host, pid), Process(self._strings.get(host, str(host)), int(pid)))
            self._threads[key] = (self.builder.add_thread(process, int(tid)), process)
            if self._first_of_file and self._first_of_file.host == process.host:
                self._parents.setdefault(process, (host, self._first_of_file.pid))
        found = self._threads[key]
        self._first_of_file = self._first_of_file or found[1]
        return found

    def _file(self, key: Any) -> int:
        """A hash may be used before it is explained, as in the file of a forked process."""
        if key not in self.files:
            self.files[key] = self.builder.add_file("")
        return self.files[key]

    def _name_file(self, key: Any, path: str) -> int:
        known = self.builder.paths[self._file(key)]
        if known != path:
            if known:  # Early versions have hashes of 16 bits, which two files may share.
                del self.files[key]
            self.builder.paths[self._file(key)] = path
        return self.files[key]

    def _take(self, event: _Json) -> None:
        arguments = event.get("args") or {}
        name = event["name"]
        if event["ph"] in _METADATA:
            self._take_metadata(name, event, arguments)
        if event["ph"] not in _SPAN:
            return
        thread, process = self._thread(event, arguments)
        start_ns = _whole(event["ts"], self._unit_ns)
        duration_ns = max(_whole(event["dur"], self._unit_ns), 0)
        category = event["cat"]
        if category in ("POSIX", "STDIO"):
            self._take_call(name.lstrip("_").removesuffix("64"), arguments, start_ns, duration_ns, thread, process)
        elif mark := _mark_of(category, name):
            self._loops[process].add(mark, start_ns, duration_ns, thread)
        elif category == "dftracer" and name == "start":
            self._unended.add(process)
            self._commands[process] = arguments.get("cmd_hash")
            if "ppid" in arguments:
                self._parents[process] = (arguments.get("hhash") or arguments.get("hostname"), int(arguments["ppid"]))
        elif category == "dftracer" and name == "end":
            self._unended.discard(process)

    def _take_metadata(self, name: str, event: _Json, arguments: _Json) -> None:
        if name == "FH":
            self._name_file(arguments["value"], str(arguments["name"]))
        elif name in ("HH", "SH"):
            self._strings[arguments["value"]] = str(arguments["name"])
        elif name == "PR" and arguments["name"] == "rank":
            self._thread(event, arguments)[1].rank = abs(_whole(arguments["value"])) % 2**31
        elif name == "CM" and arguments["name"] == "time_metric":
            self._unit_ns = _NS_A_UNIT[arguments["value"]]

    def _take_call(
        self, name: str, arguments: _Json, start_ns: int, duration_ns: int, thread: int, process: Process
    ) -> None:
        op = _OPS.get(name)
        if op is None and name not in _SEEKS:
            return
        if "fhash" in arguments:
            file = self._file(arguments["fhash"])
        elif "fname" in arguments:
            file = self._name_file(arguments["fname"], str(arguments["fname"]))
        else:
            self.nameless_reads += op == Op.READ
            return
        result = _whole(arguments.get("ret", 0))
        offset = _whole(arguments.get("offset", 0))
        requested = 0
        if op is None:
            position = self._position(file, thread, process)
            if name == "lseek":
                position[0] = max(result, 0)
            elif arguments["whence"] != os.SEEK_END:
                position[0] = max(offset + position[0] * (arguments["whence"] == os.SEEK_CUR), 0)
            return
        if op in (Op.READ, Op.WRITE):
            item_bytes = _whole(arguments.get("size", 1)) if name.startswith("f") else 1
            requested = _whole(arguments.get("count", result), item_bytes)
            result = _whole(result if "ret" in arguments else arguments["count"], item_bytes)
            if not name.startswith("p"):
                position = self._position(file, thread, process)
                offset = _whole(position[0])
                position[0] += max(result, 0)
        else:
            result = min(result, 0)
            offset, requested = self._details(op, name, arguments, file)
            if op == Op.OPEN:
                self._offsets[file, thread] = [0]
                self._offsets[file, process] = self._offsets[file, thread]
            elif op == Op.CLOSE:
                position = self._offsets.pop((file, thread), [])
                if self._offsets.get((file, process)) is position:
                    del self._offsets[file, process]
        self.ops.add(op)
        while LARGEST_TRANSFER < result < 1 << 42:  # `fread` may move more than a system call can.
            self.builder.add(start_ns, 0, op, thread, file, offset, LARGEST_TRANSFER, LARGEST_TRANSFER)
            offset += LARGEST_TRANSFER
            result -= LARGEST_TRANSFER
        result = -errno.EIO if result < 0 else min(result, LARGEST_TRANSFER)
        self.builder.add(start_ns, duration_ns, op, thread, file, offset, requested, result)

    def _position(self, file: int, thread: int, process: Process) -> list[int]:
        return self._offsets.get((file, thread)) or self._offsets.setdefault((file, process), [0])

    def _details(self, op: Op, name: str, arguments: _Json, file: int) -> tuple[int, int]:
        """Return the `offset` and `requested` of an event that moves no bytes."""
        if op == Op.OPEN:
            if name in ("fopen", "creat"):
                flags = _MODES.get(str(arguments.get("mode"))[0], _MODES["w"])
            else:
                flags = _whole(arguments.get("flags", 0)) % 2**31
            self.builder.flags[file] |= flags
            return 0, flags
        if op == Op.RENAME:
            return self._file(arguments["newpath_hash"]) if "newpath_hash" in arguments else UNKNOWN, 0
        length = _whole(arguments.get("length", 0))
        return (_whole(arguments.get("offset", 0)), length) if op == Op.MMAP else (length, 0)

    def finish_processes(self) -> bool:
        """Link each process to its parent, and add the ranks' loops. Return whether a rank's end is missing."""
        for process, key in self._parents.items():
            if parent := self._processes.get(key):
                parent.adopt(process)
        for process, key in self._commands.items():
            process.command = self._strings.get(key, "").replace(";", " ")
        of_ranks: dict[Process, LoopSpans] = defaultdict(LoopSpans)
        for process, spans in self._loops.items():
            of_ranks[process.head_of_rank].absorb(spans)
        for spans in of_ranks.values():
            for events in spans.events():
                self.builder.extend(events)
                self.ops.add(Op.STEP)
        return any(process.head_of_rank is process and not process.is_launcher for process in self._unended)


def _whole(value: Any, unit: int = 1) -> int:
    number = int(value * unit if isinstance(value, float) else int(value) * unit)
    if abs(number) >> 62:
        raise OverflowError
    return number


def read(paths: Sequence[Path]) -> JobTrace:
    """Read the files of one job: one for each rank, or for each process."""
    reader = _Reader()
    notes = [note for path in paths for note in reader.read_file(path)]
    if reader.finish_processes() and not reader.is_cut:
        reader.is_cut = True
        notes.append("The trace is cut: DFTracer did not see every rank's end. It is used as far as it goes.")
    if reader.nameless_reads and Op.READ not in reader.ops:
        raise UsageError(f"{paths[0]} gives no file or size for its reads. Record with DFTRACER_INC_METADATA=1.")
    named = [found for path in paths if (found := _RANK_IN_NAME.search(path.name))]
    if named and (ranks := len({int(found[1]) for found in named})) < int(named[0][2]):
        notes.append(f"These files hold {plural(ranks, 'rank')} of {named[0][2]}. Only what they did is known.")
    for key, file in reader.files.items():
        if not reader.builder.paths[file]:
            reader.builder.paths[file] = f"/unnamed/{key}"
    reader.files.clear()
    lacks = {Lack.FILE_SIZES} | (set() if Op.STEP in reader.ops else {Lack.BATCHES})
    return reader.builder.finish("dftracer", lacks, is_cut=reader.is_cut, notes=notes)
