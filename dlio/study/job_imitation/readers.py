"""Who read a rank's share of the dataset, and at what pace."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.study.job_imitation.amounts import Amounts
from dlio.study.job_imitation.scanning import (
    Mask,
    idle_gaps,
    ranks_of_threads,
    under_way,
    weighted_median,
)
from dlio.traces.model import Events, JobTrace, Op
from dlio.traces.repeats import previous_alike

_FEWEST_BURSTS = 4
_WORKERS_SAMPLED = 8
_REGULAR = 0.5  # So many of the bursts must be about as large as the median one.
_MOSTLY_IDLE = 0.3  # of the time, for a job's pace to be its own and not the storage's


class Bursts(NamedTuple):
    """Reads that come in equal bursts with pauses between, as they do when each step makes room for a batch."""

    bytes: float
    period_seconds: float
    pause_seconds: float


@dataclass
class Readers:
    count: int  # that were at work at once
    are_processes: bool
    in_flight: int  # the requests that were often under way at once
    is_serial: bool  # whether the thread that takes the steps reads too
    seconds_a_byte: float | None  # at which the rank went, unless the storage set that pace
    idle_share: float  # of the time, in which no call was under way
    bursts: Bursts | None = None
    think_ns: Ints | None = None  # between each call and its thread's next, descending
    sampled_bytes: int = 0  # that those calls read
    calls: Events | None = None  # those calls

    def hand_over_ns(self, batch_bytes: float) -> int | None:
        """Return the gap in which a worker process ends a batch, collates it and hands it over, without waiting.

        Later gaps may wait for the steps, but the one after the first worker's first batch never does.
        """
        if not self.are_processes or self.calls is None:
            return None
        longest = []
        for thread in np.unique(self.calls.thread)[:_WORKERS_SAMPLED]:
            own = self.calls[self.calls.thread == thread]
            batches = np.cumsum(own.result * (own.op == Op.READ), dtype=np.int64)[:-1] / batch_bytes
            gaps = (np.diff(own.start_ns) - own.duration_ns[:-1])[np.abs(batches - 1) < 0.5]
            if len(gaps):
                longest.append(int(gaps.max()))
        return min(longest, default=None)


def _at_once(owners: NDArray[Any], starts: Ints, ends: Ints) -> int:
    """Return how many owners are usually between their first and their last call."""
    _, places = np.unique(owners, return_inverse=True)
    firsts = np.full(places.max() + 1, starts.max())
    lasts = np.zeros(places.max() + 1, np.int64)
    np.minimum.at(firsts, places, starts)
    np.maximum.at(lasts, places, ends + 1)
    return max(1, int(np.percentile(under_way(firsts, lasts, starts), 75, method="higher")))


def _bursts(sample: Events) -> Bursts | None:
    gaps = idle_gaps(sample)
    if len(gaps) < 2 * _FEWEST_BURSTS or not (gaps % 10**9).any():  # strace -t tells only whole seconds.
        return None
    # The few longest gaps are the job's start, its evaluations and its checkpoints.
    weights = np.minimum(gaps, np.sort(gaps)[-_FEWEST_BURSTS])
    firsts = np.append(0, 1 + np.flatnonzero(gaps > 0.4 * weighted_median(gaps, weights)))
    if len(firsts) <= _FEWEST_BURSTS:
        return None
    sizes = np.add.reduceat((sample.result * (sample.op == Op.READ)).astype(np.int64), firsts)[:-1]
    is_usual = np.abs(sizes - np.median(sizes)) < 0.35 * np.median(sizes)
    if sizes[is_usual].sum() < _REGULAR * sizes.sum() or not is_usual.any():
        return None
    periods = np.diff(sample.start_ns[firsts])[is_usual]
    pauses = gaps[firsts[1:] - 1][is_usual]
    return Bursts(float(sizes[is_usual].mean()), float(np.median(periods)) / 1e9, float(np.median(pauses)) / 1e9)


def _has_busy_parent(trace: JobTrace, sample: Events, thread: int) -> bool:
    """A loader's worker has a parent that goes on with its own calls. A shell or a launcher only waits."""
    own = trace.threads[thread]
    parents = [at for at, other in enumerate(trace.threads) if (other.pid, other.rank) == (own.parent_pid, own.rank)]
    first, last = np.searchsorted(trace.events.start_ns, sample.start_ns[[0, -1]])
    return bool(np.isin(trace.events.thread[first:last], parents).any())


def _is_serial(trace: JobTrace, sample: Events, stepping_thread: int | None) -> bool:
    read_bytes = np.bincount(sample.thread, sample.result * (sample.op == Op.READ))
    thread = int(read_bytes.argmax())
    if read_bytes[thread] < 0.9 * read_bytes.sum():
        return False
    if stepping_thread is not None:
        return thread == stepping_thread
    own = trace.threads[thread]
    is_main = own.tid == own.pid or trace.totals is not None or not own.tid
    return is_main and not _has_busy_parent(trace, sample, thread)


def readers_of_requests(trace: JobTrace, sample: Events, stepping_thread: int | None) -> Readers:
    """`sample` has the first calls of one rank."""
    reads = sample[sample.op == Op.READ]
    ends = reads.start_ns + reads.duration_ns
    numbers: dict[tuple[str, int], int] = {}
    process_of = np.array([numbers.setdefault((one.host, one.pid), len(numbers)) for one in trace.threads])
    processes = _at_once(process_of[reads.thread], reads.start_ns, ends)
    in_flight = max(1, int(np.percentile(under_way(reads.start_ns, ends, reads.start_ns), 90, method="lower")))
    if not (reads.start_ns % 10**9).any():
        in_flight = 1
    count = max(in_flight, processes if processes > 1 else _at_once(reads.thread, reads.start_ns, ends))
    previous = previous_alike(sample.thread)
    think_ns = (sample.start_ns - (sample.start_ns + sample.duration_ns)[previous])[previous >= 0]
    span_ns = max(int(ends.max() - reads.start_ns[0]), 1)
    idle_share = min(int(idle_gaps(sample).sum()) / span_ns, 1)
    sampled_bytes = int(reads.result.sum())
    return Readers(
        count=count,
        are_processes=processes > 1,
        in_flight=in_flight,
        is_serial=count == 1 and _is_serial(trace, sample, stepping_thread),
        seconds_a_byte=span_ns / 1e9 / sampled_bytes if idle_share > _MOSTLY_IDLE else None,
        idle_share=idle_share,
        bursts=_bursts(sample) if idle_share > _MOSTLY_IDLE else None,
        think_ns=-np.sort(-think_ns.clip(0)),
        sampled_bytes=sampled_bytes,
        calls=sample,
    )


def readers_of_totals(trace: JobTrace, files: Mask, amounts: Amounts) -> Readers:
    assert trace.totals is not None
    rows = trace.totals[files[trace.totals["file"]] & (trace.totals["bytes_read"] > 0)]
    rank = amounts.busiest_rank
    is_shared = rows["thread"] < 0
    own = rows[is_shared | (ranks_of_threads(trace)[rows["thread"]] == rank)]
    alone = own[own["thread"] >= 0]
    processes = _at_once(alone["thread"], alone["first_read_ns"], alone["last_read_ns"]) if len(alone) else 1
    span_ns = max(int(own["last_read_ns"].max() - own["first_read_ns"].min()), 1)
    in_flight = float(rows["reading_ns"].sum(dtype=np.float64)) / len(amounts.bytes_by_rank) / span_ns
    idle_share = max(1 - in_flight / processes, 0)
    return Readers(
        count=max(processes, int(np.ceil(in_flight - 0.05))),
        are_processes=processes > 1,
        in_flight=max(1, round(in_flight)),
        is_serial=False,
        seconds_a_byte=span_ns / 1e9 / amounts.bytes_by_rank[rank] if idle_share > _MOSTLY_IDLE else None,
        idle_share=idle_share,
    )
