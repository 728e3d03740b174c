"""What a job's readers did while its steps waited for data."""

from collections import defaultdict
from collections.abc import Sequence
from math import ceil

import numpy as np

from dlio.results.verdict.evidence import JobWaits
from dlio.traces.figures.intervals import Intervals
from dlio.traces.figures.loops import Loop
from dlio.traces.model import Events, JobTrace, Op

_READER_SHARE = 0.05  # A process that reads less than this share of what the busiest does is no reader.


def _calls_at_once(calls: Events) -> int:
    """Return how many calls a process has under way when it is busy. A pool's threads are many more than that."""
    ends = np.sort(calls.start_ns + calls.duration_ns)
    under_way = np.arange(1, len(calls) + 1) - np.searchsorted(ends, calls.start_ns, "right")
    return max(1, ceil(np.quantile(under_way, 0.9)))


def _by_process(trace: JobTrace, calls: Events) -> dict[int, Events]:
    pids = np.array([thread.pid for thread in trace.threads])[calls.thread]
    order = np.argsort(pids, kind="stable")
    distinct, starts = np.unique(pids[order], return_index=True)
    return {pid: calls[rows] for pid, rows in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)}


def _readers(trace: JobTrace, calls: Events) -> dict[int, Events]:
    processes = _by_process(trace, calls)
    reads = {pid: int(own.are(Op.READ, Op.MMAP).sum()) for pid, own in processes.items()}
    return {pid: own for pid, own in processes.items() if reads[pid] > _READER_SHARE * max(reads.values())}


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
    for loop, calls in zip(loops, calls_of, strict=True):
        waits = loop.waits()
        waited_ns += waits.total_ns
        readers = _readers(trace, calls)
        stepping = {trace.threads[one.loader[0]].pid for one in loop.training}
        if readers:
            at_once = np.array([_calls_at_once(own) for own in readers.values()])
            firsts = np.array([own.start_ns[0] for own in readers.values()])
            lasts = np.array([(own.start_ns + own.duration_ns).max() for own in readers.values()])
            # Workers come and go with the epochs, so their number is a mean over the time in which there are any.
            reader_ns = int((at_once * waits.overlap_ns(firsts, lasts)).sum())
            with_readers_ns = int(waits.overlap_ns(*Intervals.union(firsts, lasts)).sum())
            count = reader_ns / with_readers_ns if with_readers_ns else 1
            most_readers = max(most_readers, ceil(count - 0.25))
            for own in readers.values():
                overlaps = waits.overlap_ns(own.start_ns, own.start_ns + own.duration_ns)
                moves = own.are(Op.READ, Op.WRITE)
                in_reads_ns += overlaps[moves].sum() / count
                in_metadata_ns += overlaps[~moves].sum() / count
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
        in_reads=float(in_reads_ns / scale),
        in_metadata=float(in_metadata_ns / scale),
        on_cpu=on_cpu_ns / waited_ns,
        is_partly_unseen=bool(trace.account and trace.account.blind_spots()),
    )
