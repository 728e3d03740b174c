"""What a job's readers did while its steps waited for data."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio.results.verdict.evidence import JobWaits
from dlio.traces.figures.intervals import Intervals
from dlio.traces.figures.loops import Loop
from dlio.traces.model import Events, JobTrace, Op

_READER_SHARE = 0.05  # A process that reads less than this share of what the busiest does is no reader.
_MOST_SAMPLED_CALLS = 1 << 16
_BLOCK_CALLS = 1 << 16


class _Reader(NamedTuple):
    """A process that reads."""

    calls_at_once: int  # when it is busy. A pool's threads are many more than that.
    first_ns: int
    last_ns: int
    in_reads_ns: int  # while the steps waited
    in_metadata_ns: int


def _reader(calls: Events, rows: NDArray[np.intp], waits: Intervals) -> _Reader:
    ends = np.empty(len(rows), np.int64)
    in_reads_ns = 0
    in_metadata_ns = 0
    for first in range(0, len(rows), _BLOCK_CALLS):
        block = calls[rows[first : first + _BLOCK_CALLS]]
        block_ends = np.add(block.start_ns, block.duration_ns, out=ends[first : first + _BLOCK_CALLS])
        overlaps = waits.overlap_ns(block.start_ns, block_ends)
        moves = block.are(Op.READ, Op.WRITE)
        in_reads_ns += int(overlaps[moves].sum())
        in_metadata_ns += int(overlaps[~moves].sum())
    ends.sort()
    sampled = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_SAMPLED_CALLS)).round().astype(np.intp)
    under_way = sampled + 1 - np.searchsorted(ends, calls.start_ns[rows[sampled]], "right")
    at_once = max(1, ceil(np.quantile(under_way, 0.9)))
    return _Reader(at_once, int(calls.start_ns[rows[0]]), int(ends[-1]), in_reads_ns, in_metadata_ns)


def _readers(trace: JobTrace, calls: Events, waits: Intervals) -> dict[int, _Reader]:
    """Return them by their pids."""
    pids, process_of_thread = np.unique([thread.pid for thread in trace.threads], return_inverse=True)
    processes = process_of_thread.astype(np.min_scalar_type(len(pids)))[calls.thread]
    reads = np.bincount(processes[calls.are(Op.READ, Op.MMAP)], minlength=len(pids))
    bounds = np.cumsum(np.bincount(processes, minlength=len(pids)))
    rows_of = np.split(np.argsort(processes, kind="stable"), bounds[:-1])
    reading = np.flatnonzero(reads > _READER_SHARE * reads.max())
    return {int(pids[process]): _reader(calls, rows_of[process], waits) for process in reading}


def explain_waits(trace: JobTrace, loops: Sequence[Loop], calls_of: Sequence[Events]) -> JobWaits:
    """`calls_of` has each loop's calls during its training. A loop counts for as much as it waited."""
    usage = {(one.host, one.pid): one for one in trace.account.processes} if trace.account else {}
    children = defaultdict(set)
    for thread in trace.threads:
        children[thread.host, thread.parent_pid].add(thread.pid)
    waited_ns = 0
    in_reads_ns = 0.0
    in_metadata_ns = 0.0
    on_cpu_ns = 0.0
    most_readers = 0
    has_workers = False
    restarts_workers = False
    for loop, calls in zip(loops, calls_of, strict=True):
        waits = loop.waits()
        waited_ns += waits.total_ns
        readers = _readers(trace, calls, waits)
        stepping = {trace.threads[one.loader[0]].pid for one in loop.training}
        if readers:
            at_once, firsts, lasts, reading, others = np.array(list(readers.values())).T
            # Workers come and go with the epochs, so their number is a mean over the time in which there are any.
            reader_ns = int((at_once * waits.overlap_ns(firsts, lasts)).sum())
            with_readers_ns = int(waits.overlap_ns(*Intervals.union(firsts, lasts)).sum())
            count = reader_ns / with_readers_ns if with_readers_ns else 1
            most_readers = max(most_readers, ceil(count - 0.25))
            in_reads_ns += reading.sum() / count
            in_metadata_ns += others.sum() / count
            restarts_workers |= len(Intervals.union(firsts, lasts).starts) > 1
        # Workers that read through a map make no calls, and are known only as the stepping process's children.
        pids = set(readers) - stepping or {pid for own in stepping for pid in children[loop.host, own]}
        workers = [usage[loop.host, pid] for pid in pids if (loop.host, pid) in usage and not set(readers) & stepping]
        lived = sum(worker.seconds for worker in workers)
        wanted = sum(min(worker.seconds, worker.cpu_seconds + worker.core_wait_seconds) for worker in workers)
        has_workers |= bool(workers)
        own_cpu_ns = sum(one.cpu_ns for one in loop.training)
        on_cpu_ns += min(waits.total_ns, max(own_cpu_ns, waits.total_ns * wanted / lived if lived else 0))
    waited_ns = max(1, waited_ns)
    scale = max(waited_ns, in_reads_ns + in_metadata_ns)
    return JobWaits(
        readers=most_readers,
        has_workers=has_workers,
        restarts_workers=restarts_workers,
        in_reads=float(in_reads_ns / scale),
        in_metadata=float(in_metadata_ns / scale),
        on_cpu=on_cpu_ns / waited_ns,
        is_partly_unseen=bool(trace.account and trace.account.blind_spots()),
    )
