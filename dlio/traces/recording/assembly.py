"""Makes one trace of the logs of a job's processes, in memory that grows with its files and not with its events.

The logs are read twice: for the files and the threads, and then for the events in order.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.recorded_rows import LONGEST_NAME_ROWS, ROW_BYTES, RowTally
from dlio.errors import DamagedError
from dlio.meters.mounts import file_system_type
from dlio.traces.account import Account, ProcessUsage, Unseen
from dlio.traces.model import Events, Files, Op, Role, Thread
from dlio.traces.recording.logs import Log
from dlio.traces.recording.parts import Parts
from dlio.traces.recording.programs import is_static
from dlio.traces.roles import find_installed_dataset, roles_of, set_searches_apart

_PIECE_ROWS = 1 << 14  # A piece and its columns stay in the CPU's cache.
_NEVER = np.iinfo(np.int64).max

Process = tuple[str, int]  # a host and a pid


class _Piece(NamedTuple):
    first_ns: int  # the earliest start in it
    log: Log
    start: int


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
        self._lost_logs = len(paths) - sum(log.is_whole for log in self._logs)
        self._logs.sort(key=lambda log: log.header["began_ns"])  # A parent comes before its children.
        self._set_clocks()

        self._tally = RowTally()
        self._pieces: list[_Piece] = []
        self._thread_numbers: dict[Process, dict[int, int]] = defaultdict(dict)  # by their ids
        self._stated_ranks: dict[Process, int] = {}
        self._bytes_read_on: Counter[str] = Counter()
        for log in self._logs:
            self._survey(log)
        self._pieces.sort(key=lambda piece: piece.first_ns)
        self.most_events = self._tally.events
        self.threads = self._number_threads()
        self.files = self._files()
        self.account = self._account()

    def _set_clocks(self) -> None:
        """A host's processes share its monotonic clock. Hosts are set side by side by their time of day."""
        ahead = {log.host: log.header["unix_minus_monotonic_ns"] for log in reversed(self._logs)}
        beginnings = [log.header["began_ns"] + ahead[log.host] for log in self._logs]
        self._origin_unix_ns = min([claim.unix_ns for claim in self._claims] + beginnings)
        self._shift_ns: dict[str, int] = {host: ns - self._origin_unix_ns for host, ns in ahead.items()}

    def _survey(self, log: Log) -> None:
        for start in range(0, log.count, _PIECE_ROWS):
            rows = log.rows(start, start + _PIECE_ROWS + LONGEST_NAME_ROWS)
            first_ns, tids, bytes_read, rank = self._tally.survey(rows, _PIECE_ROWS)
            if tids:
                self._pieces.append(_Piece(first_ns + self._shift_ns[log.host], log, start))
            self._thread_numbers[log.host, log.pid] |= dict.fromkeys(sorted(tids), 0)
            self._bytes_read_on[log.host] += bytes_read
            if rank is not None:
                self._stated_ranks[log.host, log.pid] = rank

    def _number_threads(self) -> list[Thread]:
        """A process has the rank that it or an ancestor stated, or else that of its launcher's variables."""
        parents: dict[Process, int] = {}
        self._ranks: dict[Process, int] = {}
        for log in self._logs:
            process = (log.host, log.pid)
            parent = (log.host, parents.setdefault(process, log.header["parent_pid"]))
            if parent in self._stated_ranks:
                self._stated_ranks.setdefault(process, self._stated_ranks[parent])
            self._ranks[process] = self._stated_ranks.get(process, max(0, log.header["rank"]))
        threads: list[Thread] = []
        for (host, pid), numbers in self._thread_numbers.items():
            for tid in numbers:
                numbers[tid] = len(threads)
                threads.append(Thread(host, self._ranks[host, pid], pid, tid, parents[host, pid]))
        return threads

    def _files(self) -> Files:
        """A file whose name was lost has an empty path, and no event will name it."""
        names = self._tally.names
        paths = [os.fsdecode(name or b"") for name in names]
        columns = self._tally.columns()
        sizes = columns["size"].copy()
        ops = columns["ops"].copy()
        for old, new in self._tally.renames:
            ops[new] |= 1 << Op.RENAME
            sizes[new] = max(sizes[old], sizes[new])
        files = Files(paths, sizes, columns["flags"].copy(), roles_of(paths))
        files.role[[name is None for name in names]] = Role.SYSTEM
        find_installed_dataset(files, columns["bytes_read"])
        set_searches_apart(files, ops, self._tally.programs)
        return files

    def _events_of(self, piece: _Piece) -> Events:
        log = piece.log
        rows = log.rows(piece.start, piece.start + _PIECE_ROWS)
        events = Events.of(len(rows) // ROW_BYTES)
        threads = self._thread_numbers[log.host, log.pid]
        return events[: self._tally.fill(rows, self._shift_ns[log.host], threads, events)]

    def blocks(self) -> Iterator[Events]:
        """Yield the events in the order of their starts."""
        horizons = [piece.first_ns for piece in self._pieces[1:]]
        pending: list[Events] = []
        carried = 0
        for piece, horizon in zip(self._pieces, [*horizons, _NEVER], strict=False):
            pending.append(self._events_of(piece))
            # What starts after the next piece's first event waits for that piece, and is not sorted too often.
            if horizon == _NEVER or sum(map(len, pending)) >= 2 * carried + _PIECE_ROWS // 2:
                events = Events.joined(pending)
                if (events.start_ns[1:] < events.start_ns[:-1]).any():
                    events.sort()
                ready = int(np.searchsorted(events.start_ns, horizon))
                pending = [events[ready:]]
                carried = len(events) - ready
                yield events[:ready]

    def _static_programs(self) -> list[str]:
        programs = {self.files.paths[file] for file in self._tally.programs}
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

    def _data_files_with(self, *ops: Op) -> NDArray[np.bool_]:
        has_op = self._tally.columns()["ops"] & sum(1 << op for op in ops) != 0
        found: NDArray[np.bool_] = has_op & (self.files.role == Role.DATA)
        return found

    def _unused_files(self) -> NDArray[np.bool_]:
        """Return the files of data that were opened and may hold something, and that no call was seen to use."""
        is_unused = self._data_files_with(Op.OPEN) & ~self._data_files_with(Op.READ, Op.WRITE, Op.MMAP, Op.LIST)
        is_unused &= (self.files.flags & (os.O_DIRECTORY | os.O_PATH) == 0) & (self.files.size != 0)
        return is_unused

    def _unseen(self) -> Unseen:
        """torch.distributed has a ring for its sockets. So io_uring counts only if data may have gone through it."""
        unseen = Unseen(int(np.bitwise_or.reduce([0, *(log.header["unseen"] for log in self._logs)])))
        is_read = self._data_files_with(Op.READ)
        sizes = self.files.size[is_read]
        is_mostly_read = 2 * np.minimum(self._tally.columns()["bytes_read"][is_read], sizes).sum() >= sizes.sum()
        return unseen & ~Unseen.IO_URING if is_mostly_read and not self._unused_files().any() else unseen

    def _add_kernel_counts(self, account: Account) -> None:
        """A recorder learns the kernel's counts only of its own descendants, and only when they have ended."""
        hosts = {claim.host for claim in self._claims}
        account.seen_bytes_read = sum(self._bytes_read_on[host] for host in hosts)
        if not account.is_finished or any(ending.kernel_bytes_read is None for ending in self._endings):
            return
        not_from_files = sum(log.header["other_bytes_read"] for log in self._logs if log.host in hosts)
        counted = sum(ending.kernel_bytes_read or 0 for ending in self._endings)
        account.kernel_bytes_read = max(0, counted - not_from_files)
        if hosts.issuperset(log.host for log in self._logs):
            account.device_bytes_read = sum(ending.device_bytes_read or 0 for ending in self._endings)

    def _account(self) -> Account:
        claim = self._claims[0]
        endings = self._endings
        logs = self._logs
        is_finished = len(endings) >= claim.ranks
        bytes_read = np.where(self.files.role == Role.DATA, self._tally.columns()["bytes_read"], 0)
        is_mapped = self._data_files_with(Op.MMAP)
        stated_ranks = max([claim.ranks, *(log.header["ranks"] for log in logs)])
        seen_ranks = {*self._ranks.values(), *(claim.rank for claim in self._claims)}
        account = Account(
            program=claim.program,
            started_unix_ns=self._origin_unix_ns,
            seconds=(max(ending.unix_ns for ending in endings) - self._origin_unix_ns) / 1e9 if is_finished else None,
            exit_status=next((ending.status for ending in endings if ending.status), 0 if is_finished else None),
            is_anonymous=claim.is_anonymous,
            is_finished=is_finished,
            left_processes=any(ending.left_processes for ending in endings),
            lost_events=sum(log.header["lost_rows"] for log in logs),
            lost_logs=self._lost_logs,
            missing_ranks=max(0, stated_ranks - len(seen_ranks)),
            has_batches=self._tally.has_batches,
            data_files_read=int(np.count_nonzero(bytes_read)),
            data_bytes_read=int(bytes_read.sum()),
            file_system=file_system_type(self.files.paths[int(bytes_read.argmax())]) if bytes_read.any() else None,
            cores=claim.cores,
            mapped_files=int(is_mapped.sum()),
            mapped_bytes=int(self.files.size[is_mapped].clip(0).sum()),
            unread_files=int(np.count_nonzero(self._unused_files() & (self.files.flags & os.O_WRONLY == 0))),
            unseen=int(self._unseen()),
            static_programs=self._static_programs(),
            programs_run=len({(log.host, log.pid, log.header["began_ns"]) for log in logs}),
            processes=self._usage(),
        )
        self._add_kernel_counts(account)
        return account
