"""The figures of a job's calls on its data."""

import os
from collections.abc import Sequence

import numpy as np

from dlio._native.histogram import Histogram
from dlio.meters.mounts import IN_MEMORY
from dlio.results.models.checkpoint import Checkpoints, Transfer
from dlio.results.models.io import DatasetSize, Io
from dlio.results.spread import bins, spread
from dlio.traces.account import Account
from dlio.traces.figures.intervals import active_ns
from dlio.traces.figures.loops import Loop, Save
from dlio.traces.model import Events, JobTrace, Op

_MOST_LISTED_SAVES = 1000


def _histogram(calls: Events, *ops: Op) -> Histogram:
    histogram = Histogram()
    histogram.add_all(calls.duration_ns[calls.are(*ops)])
    return histogram


def bytes_moved(calls: Events, op: Op) -> int:
    return int(calls.result[calls.op == op].sum(dtype=np.int64))


def io_figures(calls_of: Sequence[Events], seconds: float | None) -> Io:
    """`calls_of` has the calls of each rank, and rates are taken over `seconds`."""
    reads = [_histogram(calls, Op.READ) for calls in calls_of]
    opens = [_histogram(calls, Op.OPEN) for calls in calls_of]
    bytes_read = sum(bytes_moved(calls, Op.READ) for calls in calls_of)
    open_count = sum(histogram.count for histogram in opens)
    metadata = sum(int(calls.are(Op.STAT, Op.FSTAT, Op.CLOSE, Op.LIST).sum()) for calls in calls_of)
    return Io(
        bytes_read=bytes_read,
        bytes_per_second=bytes_read / seconds if seconds else None,
        reads=sum(histogram.count for histogram in reads),
        opens=open_count,
        opens_per_second=open_count / seconds if seconds else None,
        metadata_calls=metadata,
        metadata_calls_per_second=metadata / seconds if seconds else None,
        read_seconds=spread(reads),
        open_seconds=spread(opens),
        read_histogram=bins(reads),
        open_histogram=bins(opens),
        active_seconds=max((active_ns(calls) for calls in calls_of), default=0) / 1e9,
        reading_seconds=sum(histogram.total_ns for histogram in reads) / 1e9,
        opening_seconds=sum(histogram.total_ns for histogram in opens) / 1e9,
    )


def note_origin(io: Io, account: Account) -> None:
    """Say how much of the data came from memory, where the kernel's count for the whole job can tell."""
    io.device_bytes_read = account.device_bytes_read
    io.cached_unknown_because = account.why_cached_is_unknown if io.reads else "the trace has no read of data"
    if not io.cached_unknown_because:
        io.cached_percent = account.cached_percent
        io.cached_from = "file system" if account.file_system in IN_MEMORY else "counters"


def dataset_size(trace: JobTrace, calls_of: Sequence[Events], samples: int) -> DatasetSize:
    is_read = np.zeros(len(trace.files), np.bool_)
    for calls in calls_of:
        is_read[calls.file[calls.are(Op.READ, Op.MMAP)]] = True
    return DatasetSize(
        files=int(is_read.sum()),
        samples=samples,
        bytes=int(trace.files.size[is_read].clip(0).sum()),
        file_system=trace.account.file_system if trace.account else None,
    )


def _transfer(trace: JobTrace, saves: Sequence[Save]) -> Transfer:
    size = sum(bytes_moved(save.writes, Op.WRITE) for save in saves)
    seconds = max(save.end_ns - save.start_ns for save in saves) / 1e9
    name = os.path.basename(trace.files.paths[saves[0].writes.file[0]])
    return Transfer(name=name, bytes=size, seconds=seconds, bytes_per_second=size / seconds if seconds else None)


def _is_durable(trace: JobTrace, save: Save) -> bool:
    calls = save.writes
    writes_through = trace.files.flags[calls.file[calls.op == Op.WRITE]] & os.O_DSYNC  # O_SYNC has this bit too.
    return bool(calls.are(Op.SYNC, Op.DATASYNC).any() or writes_through.all())


def checkpoint_figures(trace: JobTrace, loops: Sequence[Loop], blocked_seconds: float | None) -> Checkpoints | None:
    """The nth saves of all ranks make one checkpoint."""
    count = max(len(loop.saves) for loop in loops)
    if not count:
        return None
    saves = [save for loop in loops for save in loop.saves]
    writes = [_transfer(trace, [loop.saves[n] for loop in loops if n < len(loop.saves)]) for n in range(count)]
    size = sum(write.bytes for write in writes)
    seconds = sum(write.seconds for write in writes)
    syncs = [_histogram(save.writes, Op.SYNC, Op.DATASYNC) for save in saves]
    return Checkpoints(
        folder=os.path.dirname(trace.files.paths[saves[0].writes.file[0]]),
        durable=all(_is_durable(trace, save) for save in saves),
        count=count,
        bytes_per_checkpoint=size // count,
        whole_ranks=None,
        subset=False,
        bytes_written=size,
        write_seconds=seconds,
        write_bytes_per_second=size / seconds if seconds else None,
        write_request_seconds=spread(_histogram(save.writes, Op.WRITE) for save in saves),
        fsync_seconds=spread(syncs),
        read_count=0,
        bytes_read=0,
        read_seconds=None,
        read_bytes_per_second=None,
        cached_percent=None,
        device_bytes_read=None,
        blocked_seconds=blocked_seconds,
        asynchronous=None,
        removed=0,
        remove_seconds=None,
        retries=0,
        writes=writes[:_MOST_LISTED_SAVES],
        reads=[],
    )
