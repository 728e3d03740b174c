"""Makes one trace of the logs of a job's processes, in memory that grows with its files and not with its events.

The logs are read three times: for the names and threads, for what is known of each file, and for the events in order.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.errors import DamagedError
from dlio.meters.mounts import file_system_type
from dlio.traces.account import Account, ProcessUsage, Unseen
from dlio.traces.model import UNKNOWN, Events, Files, Op, Role, Thread
from dlio.traces.recording.logs import Log, Note, Rows
from dlio.traces.recording.parts import Parts
from dlio.traces.recording.programs import is_static
from dlio.traces.roles import roles_of

_PIECE_ROWS = 1 << 14  # A piece and its columns stay in the CPU's cache.
_COPIED_COLUMNS = ("duration_ns", "op", "offset", "requested", "result")
_NEVER = np.iinfo(np.int64).max

Process = tuple[str, int]  # a host and a pid


class _Piece(NamedTuple):
    first_ns: int  # the earliest start in it, by its host's monotonic clock
    log: Log
    start: int


def _runs(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return each run of equal values and its length. Neighbouring rows mostly share their thread and their file."""
    starts = np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1]))
    return values[starts], np.diff(starts, append=len(values))


class Assembly:
    """The tables of a recording, and its events in blocks."""

    def __init__(self, parts: Parts) -> None:
        self._claims = parts.claims()
        self._endings = parts.endings()
        if not self._claims:
            raise DamagedError(f"{parts.output} is an unfinished recording, and {parts.folder} no longer holds it.")
        self._logs: list[Log] = []
        paths = parts.logs()
        for path in paths:
            with suppress(ValueError):
                self._logs.append(Log(path))
        self._unwritten_logs = len(paths) - sum(log.is_whole for log in self._logs)
        self._logs.sort(key=lambda log: log.header["began_ns"])

        self._pieces: list[_Piece] = []
        self._thread_numbers: dict[tuple[str, int, int], int] = {}
        self._stated_ranks: dict[Process, int] = {}
        self._programs: set[int] = set()
        names: dict[int, bytes] = {}
        for log in self._logs:
            for start in range(0, log.count, _PIECE_ROWS):
                self._survey(log, start, log.add_names(start, start + _PIECE_ROWS, names))
        self._set_clocks()
        self.threads = self._list_threads()

        hashes = sorted(names)
        self._hashes = np.array([*hashes, 0], np.uint64)  # The last stands where a search finds none.
        file_paths = [os.fsdecode(names.pop(file)) for file in hashes]
        count = len(file_paths)
        self.files = Files(file_paths, np.full(count, UNKNOWN), np.zeros(count, np.int32), roles_of(file_paths))
        self._bytes_read = np.zeros(count, np.int64)
        self._bytes_seen_by_host: Counter[str] = Counter()
        self._did = np.zeros((len(Op), count), np.bool_)
        self._has_batches = False
        self._renames: list[tuple[int, int]] = []
        self.most_events = 0
        for piece in self._pieces:
            self._tally(piece.log, piece.log.rows(piece.start, piece.start + _PIECE_ROWS))
        for old, new in self._renames:
            self.files.size[new] = max(self.files.size[old], self.files.size[new])
        self.account = self._account()

    def _survey(self, log: Log, start: int, rows: Rows) -> None:
        ops = np.ascontiguousarray(rows["op"])
        is_event = ops < Note.NAME
        self._pieces.append(_Piece(int(rows["start_ns"].min(where=is_event, initial=_NEVER)), log, start))
        for tid in np.unique(_runs(rows["tag"][is_event] >> 8)[0]).tolist():
            self._thread_numbers.setdefault((log.host, log.pid, tid), len(self._thread_numbers))
        self._programs.update(rows["file"][ops == Note.PROGRAM].tolist())
        for rank in rows["offset"][ops == Note.RANK].tolist():
            self._stated_ranks[log.host, log.pid] = rank

    def _set_clocks(self) -> None:
        """A host's processes share its monotonic clock. Hosts are set side by side by their time of day."""
        ahead = {log.host: log.header["unix_minus_monotonic_ns"] for log in reversed(self._logs)}
        beginnings = [log.header["began_ns"] + ahead[log.host] for log in self._logs]
        self._origin_unix_ns = min([claim.unix_ns for claim in self._claims] + beginnings)
        self._shift_ns: dict[str, int] = {host: ns - self._origin_unix_ns for host, ns in ahead.items()}

    def _list_threads(self) -> list[Thread]:
        parents: dict[Process, int] = {}
        ranks: dict[Process, int] = {}
        for log in self._logs:  # A parent comes before its children.
            process = (log.host, log.pid)
            parent = (log.host, parents.setdefault(process, log.header["parent_pid"]))
            if parent in self._stated_ranks:
                self._stated_ranks.setdefault(process, self._stated_ranks[parent])
            ranks[process] = self._stated_ranks.get(process, max(0, log.header["rank"]))
        self._ranks = ranks
        return [Thread(host, ranks[host, pid], pid, tid, parents[host, pid]) for host, pid, tid in self._thread_numbers]

    def _files_of(self, hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
        """A hash is UNKNOWN if it is 0, or if the row with its name was lost."""
        values, lengths = _runs(hashes)
        places = np.searchsorted(self._hashes[:-1], values)
        is_found = (self._hashes[places] == values) & (values != 0)
        return np.repeat(np.where(is_found, places, UNKNOWN).astype(np.int32), lengths)

    def _tally(self, log: Log, rows: Rows) -> None:
        ops = np.ascontiguousarray(rows["op"])
        self.most_events += int(np.count_nonzero(ops < Note.NAME))
        self._has_batches |= bool((ops == Op.WAIT).any())
        kept = np.flatnonzero(((ops < len(Op)) | (ops == Note.SIZE)) & (rows["result"] >= 0))
        files = self._files_of(rows["file"][kept])
        kept = kept[files != UNKNOWN]
        files = files[files != UNKNOWN]
        ops = ops[kept]

        def of(*wanted: int) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
            chosen = np.flatnonzero(np.logical_or.reduce([ops == op for op in wanted]))
            return files[chosen], kept[chosen]

        for op in (Op.OPEN, Op.READ, Op.WRITE, Op.MMAP):
            self._did[op, of(op)[0]] = True
        sized, places = of(Note.SIZE, Op.STAT, Op.FSTAT, Op.TRUNCATE)
        np.maximum.at(self.files.size, sized, rows["offset"][places])
        written, places = of(Op.WRITE)
        np.maximum.at(self.files.size, written, rows["offset"][places] + rows["result"][places])
        opened, places = of(Op.OPEN)
        for flags in np.unique(_runs(rows["requested"][places])[0]).tolist():
            self.files.flags[opened[rows["requested"][places] == flags]] |= flags
        read, places = of(Op.READ)
        moved = rows["result"][places].astype(np.int64)
        np.add.at(self._bytes_read, read, moved)
        self._bytes_seen_by_host[log.host] += int(moved.sum())
        old, places = of(Op.RENAME)
        new = self._files_of(rows["offset"][places].view(np.uint64))
        self._renames += zip(old[new != UNKNOWN].tolist(), new[new != UNKNOWN].tolist(), strict=True)

    def _events_of(self, piece: _Piece) -> Events:
        log = piece.log
        rows = log.rows(piece.start, piece.start + _PIECE_ROWS)
        rows = rows.view(f"V{rows.itemsize}")[rows["op"] < len(Op)].view(rows.dtype)  # Whole rows copy faster.
        tids, lengths = _runs(rows["tag"] >> 8)
        distinct, places = np.unique(tids, return_inverse=True)
        numbers = np.array([self._thread_numbers.get((log.host, log.pid, tid), 0) for tid in distinct.tolist()])
        events = Events.of(
            len(rows),
            start_ns=rows["start_ns"] + self._shift_ns[log.host],
            thread=np.repeat(numbers[places], lengths),
            file=self._files_of(np.ascontiguousarray(rows["file"])),
            **{name: np.ascontiguousarray(rows[name]) for name in _COPIED_COLUMNS},
        )
        is_rename = events.op == Op.RENAME
        events.offset[is_rename] = self._files_of(events.offset[is_rename].view(np.uint64))
        is_nameless = ((events.file == UNKNOWN) & (events.op < Op.EPOCH)) | (is_rename & (events.offset == UNKNOWN))
        return events[~is_nameless] if is_nameless.any() else events

    def blocks(self) -> Iterator[Events]:
        """Yield the events in the order of their starts."""
        pieces = [piece for piece in self._pieces if piece.first_ns != _NEVER]
        pieces.sort(key=lambda piece: piece.first_ns + self._shift_ns[piece.log.host])
        horizons = [piece.first_ns + self._shift_ns[piece.log.host] for piece in pieces[1:]]
        pending: list[Events] = []
        carried = 0
        for piece, horizon in zip(pieces, [*horizons, _NEVER], strict=False):
            pending.append(self._events_of(piece))
            # What starts after the next piece's first event waits for that piece, and is not sorted too often.
            if horizon == _NEVER or sum(map(len, pending)) >= 2 * carried + _PIECE_ROWS:
                events = Events.joined(pending)
                events.sort()
                ready = int(np.searchsorted(events.start_ns, horizon))
                pending = [events[ready:]]
                carried = len(events) - ready
                yield events[:ready]

    def _static_programs(self) -> list[str]:
        run = self._files_of(np.array(list(self._programs), np.uint64))
        programs = {self.files.paths[file] for file in run[run != UNKNOWN]}
        programs |= {claim.executable for claim in self._claims}
        return sorted({os.path.basename(program) for program in programs if is_static(program)})

    def _usage(self) -> list[ProcessUsage]:
        began: dict[Process, int] = {}
        latest: dict[Process, Log] = {}
        for log in self._logs:
            process = (log.host, log.pid)
            began.setdefault(process, log.header["began_ns"])
            if log.header["sampled_ns"] >= latest.setdefault(process, log).header["sampled_ns"]:
                latest[process] = log
        return [
            ProcessUsage(
                host=log.host,
                pid=log.pid,
                seconds=max(0, log.header["sampled_ns"] - began[process]) / 1e9,
                cpu_seconds=log.header["cpu_ns"] / 1e9,
                core_wait_seconds=log.header["core_wait_ns"] / 1e9,
            )
            for process, log in latest.items()
        ]

    def _account(self) -> Account:
        claim = self._claims[0]
        endings = self._endings
        logs = self._logs
        is_finished = len(endings) >= claim.ranks
        # A recorder learns the kernel's counts only of its own descendants, and only when they have ended.
        own_hosts = {claim.host for claim in self._claims}
        is_counted = is_finished and all(ending.kernel_bytes_read is not None for ending in endings)
        is_all_counted = is_counted and own_hosts.issuperset(log.host for log in logs)
        seen = sum(self._bytes_seen_by_host[host] for host in own_hosts)
        counted = sum(ending.kernel_bytes_read or 0 for ending in endings)
        other = sum(log.header["other_bytes_read"] for log in logs if log.host in own_hosts)

        is_data = self.files.role == Role.DATA
        bytes_read = np.where(is_data, self._bytes_read, 0)
        is_mapped = is_data & self._did[Op.MMAP]
        is_unused = ~self._did[[Op.READ, Op.WRITE, Op.MMAP]].any(axis=0)
        is_unread = is_data & self._did[Op.OPEN] & is_unused & (self.files.size != 0)
        is_unread &= (self.files.flags & (os.O_WRONLY | os.O_DIRECTORY | os.O_PATH)) == 0
        file_system = file_system_type(self.files.paths[int(bytes_read.argmax())]) if bytes_read.any() else None
        unseen = Unseen(int(np.bitwise_or.reduce([0, *(log.header["unseen"] for log in logs)])))
        stated_size = max([claim.ranks, *(log.header["ranks"] for log in logs)])
        return Account(
            program=claim.program,
            started_unix_ns=self._origin_unix_ns,
            seconds=(max(ending.unix_ns for ending in endings) - self._origin_unix_ns) / 1e9 if is_finished else None,
            exit_status=next((ending.status for ending in endings if ending.status), 0 if is_finished else None),
            is_anonymous=claim.is_anonymous,
            is_finished=is_finished,
            left_processes=any(ending.left_processes for ending in endings),
            lost_events=sum(log.header["lost_rows"] for log in logs),
            lost_logs=self._unwritten_logs,
            missing_ranks=max(0, stated_size - len({*self._ranks.values(), *(claim.rank for claim in self._claims)})),
            has_batches=self._has_batches,
            data_files_read=int(np.count_nonzero(bytes_read)),
            data_bytes_read=int(bytes_read.sum()),
            file_system=file_system,
            cores=claim.cores,
            seen_bytes_read=seen,
            kernel_bytes_read=max(0, counted - other) if is_counted else None,
            device_bytes_read=sum(end.device_bytes_read or 0 for end in endings) if is_all_counted else None,
            mapped_files=int(is_mapped.sum()),
            mapped_bytes=int(self.files.size[is_mapped].clip(0).sum()),
            unread_files=int(is_unread.sum()),
            unseen=int(unseen),
            static_programs=self._static_programs(),
            programs_run=len({(log.host, log.pid, log.header["began_ns"]) for log in logs}),
            processes=self._usage(),
        )
