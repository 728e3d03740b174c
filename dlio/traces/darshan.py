"""Reads Darshan's logs: totals for each file, and with DXT each read and write too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlio.errors import UsageError, failed
from dlio.traces.building import LARGEST_TRANSFER, Process, TraceBuilder
from dlio.traces.darshan_log import Log, Segments, byte_order
from dlio.traces.model import TOTALS, UNKNOWN, Events, JobTrace, Lack, Op

_MOST_RANKS = 1 << 17  # Each takes memory, whether or not it has records.
_MOST_COUNT = 1 << 56
_LONGEST_SECONDS = 1e9
_COUNTS = ("reads", "bytes_read", "writes", "bytes_written", "common_sizes", "common_counts")
_TIMES = ("first_read", "last_read", "first_write", "last_write")


def recognises(path: Path, head: bytes) -> bool:
    return byte_order(head) is not None


def _nanoseconds(seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.asarray(np.nan_to_num(seconds).clip(0, _LONGEST_SECONDS) * 1e9, np.int64)


class _Reader:
    """Adds the logs of one job to a trace: one for all ranks, or without MPI one for each process."""

    def __init__(self) -> None:
        self.builder = TraceBuilder()
        self.totals: list[NDArray[Any]] = [np.zeros(0, TOTALS)]
        self.files: dict[int, int] = {}  # by the id of a record, which is a hash of the path
        self.singles: list[tuple[Process, int | None]] = []  # each process without MPI, and its parent's pid
        self.has_threads = False
        self._ranks_so_far = 0
        self._processes: list[Process] = []  # of the log's ranks
        self._main_threads = np.zeros(0, np.int32)
        self._threads: dict[tuple[int, int], int] = {}

    def read_log(self, log: Log) -> None:
        if not 0 < log.ranks <= _MOST_RANKS:
            raise UsageError(f"{log.path} tells of {log.ranks:,} ranks. dlio reads logs of 1 to {_MOST_RANKS:,}.")
        self.builder.origin_ns = min(self.builder.origin_ns or log.start_ns, log.start_ns)
        if log.ranks == 1:
            # Under a scheduler all processes have the job's id, so the count of logs tells them apart.
            self._processes = [Process(f"log {len(self.singles)}", log.job_id)]
            self.singles.append((self._processes[0], log.parent_pid))
        else:
            ranks = range(self._ranks_so_far, self._ranks_so_far + log.ranks)
            self._processes = [Process("", rank, rank=rank) for rank in ranks]
            self._ranks_so_far += log.ranks
        self._main_threads = np.array([self.builder.add_thread(one, one.pid) for one in self._processes], np.int32)
        self._threads = {}
        for record_id, path in log.names():
            if record_id not in self.files:
                self.files[record_id] = self.builder.add_file(path)
        for records in log.records():
            self._add_totals(records, log)
        for segments in log.segments():
            if segments.record_id in self.files and 0 <= segments.rank < log.ranks:
                self._add_events(segments, log)

    def _add_totals(self, records: NDArray[Any], log: Log) -> None:
        files = np.array([self.files.get(record_id, UNKNOWN) for record_id in records["id"].tolist()], np.int32)
        is_known = (files != UNKNOWN) & (records["rank"] < log.ranks)
        records = records[is_known]

        def count(name: str) -> Any:
            return records[name].clip(0, _MOST_COUNT) if name in (records.dtype.names or ()) else 0

        totals = np.zeros(len(records), TOTALS)
        totals["file"] = files[is_known]
        is_shared = (records["rank"] < 0) & (log.ranks > 1)
        totals["thread"] = np.where(is_shared, UNKNOWN, self._main_threads[records["rank"].clip(0)])
        for name in _COUNTS:
            totals[name] = count(name)
        # Darshan counts a `dup`, a `fileno` and an `fdopen` among the opens.
        totals["opens"] = np.maximum(count("opens") - count("dups") - count("filenos"), 0)
        totals["syncs"] = count("fsyncs") + count("fdsyncs")
        totals["read_extent"] = count("last_byte_read") + (totals["bytes_read"] > 0)
        totals["write_extent"] = count("last_byte_written") + (totals["bytes_written"] > 0)
        totals["seeking_reads"] = np.maximum(count("reads") - count("consecutive_reads"), 0)
        totals["backward_reads"] = np.maximum(count("reads") - count("ascending_reads"), 0)
        if "seeks" in (records.dtype.names or ()):  # STDIO counts only those.
            totals["seeking_reads"] = np.minimum(count("seeks"), count("reads"))
            totals["backward_reads"] = totals["seeking_reads"] // 2
        totals["reading_ns"] = _nanoseconds(records["read_seconds"])
        totals["writing_ns"] = _nanoseconds(records["write_seconds"])
        for name in _TIMES:
            totals[f"{name}_ns"] = log.start_ns + _nanoseconds(records[name])
        self.totals.append(totals)

    def _thread(self, rank: int, pthread: int) -> int:
        if (rank, pthread) not in self._threads:
            process = self._processes[rank]
            self._threads[rank, pthread] = self.builder.add_thread(process, process.pid + 1 + len(self._threads))
        return self._threads[rank, pthread]

    def _add_events(self, segments: Segments, log: Log) -> None:
        table = segments.table
        threads = self._main_threads[segments.rank]
        if "pthread" in (table.dtype.names or ()):
            self.has_threads = True
            pthreads, places = np.unique(table["pthread"], return_inverse=True)
            threads = np.array([self._thread(segments.rank, pthread) for pthread in pthreads.tolist()])[places]
        starts = _nanoseconds(table["start"])
        lengths = table["length"].clip(0, LARGEST_TRANSFER)
        events = Events.of(
            len(table),
            start_ns=log.start_ns + starts,
            duration_ns=(_nanoseconds(table["end"]) - starts).clip(0),
            op=Op.WRITE if segments.are_writes else Op.READ,
            thread=threads,
            file=self.files[segments.record_id],
            offset=table["offset"].clip(0, _MOST_COUNT),
            requested=lengths,
            result=lengths,
        )
        self.builder.extend(events)

    def link_processes(self) -> None:
        """Give each forked process the rank of its parent. Those whose parent left no log count as one rank."""
        parents = {process.pid: process for process, parent_pid in self.singles if parent_pid is None}
        parents = {process.pid: process for process, _ in self.singles} | parents
        for process, parent_pid in self.singles:
            if parent_pid is not None:
                parents.setdefault(parent_pid, Process("", parent_pid)).adopt(process)


def read(paths: Sequence[Path]) -> JobTrace:
    """Read the logs of one job."""
    reader = _Reader()
    notes = []
    is_cut = False
    for path in paths:
        try:
            with path.open("rb") as file:
                log = Log(path, file)
                reader.read_log(log)
        except OSError as error:
            raise UsageError(str(failed("read", path, error))) from None
        if log.is_cut:
            is_cut = True
            notes.append(f"{path} is cut or damaged. It is used as far as it goes.")
        if log.posix.is_partial or log.stdio.is_partial:
            notes.append("Darshan ran out of records, so files are missing. Raise its MAX_RECORDS, MODMEM and NAMEMEM.")
        if log.dxt.is_partial:
            notes.append(
                "Darshan ran out of memory for DXT, so requests are missing. Raise its MAX_RECORDS and MODMEM."
            )
    reader.link_processes()
    reader.files.clear()
    lacks = {Lack.OPENS, Lack.METADATA, Lack.FILE_SIZES, Lack.BATCHES}
    lacks |= set() if reader.has_threads else {Lack.THREADS}
    trace = reader.builder.finish("darshan", lacks, is_cut=is_cut, notes=list(dict.fromkeys(notes)))
    if not len(trace.events):
        trace.lacks |= {Lack.REQUESTS, Lack.DURATIONS, Lack.OFFSETS}
    trace.totals = np.concatenate(reader.totals)
    for name in _TIMES:
        trace.totals[f"{name}_ns"] -= reader.builder.origin_ns
    return trace
