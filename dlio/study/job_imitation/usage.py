"""What a job did to each of its files, in sum."""

from dataclasses import dataclass

import numpy as np

from dlio._native.columns import Ints
from dlio.study.job_imitation.scanning import Mask, calls
from dlio.traces.model import JobTrace, Op

NEVER = np.iinfo(np.int64).max


@dataclass
class Usage:
    """Each array has a value for every file of the trace."""

    bytes_read: Ints
    extent: Ints  # where the furthest read ended
    first_read_ns: Ints  # A map counts as a read here.
    last_read_ns: Ints
    is_mapped: Mask
    is_written: Mask


def usage_of(trace: JobTrace) -> Usage:
    count = len(trace.files)
    usage = Usage(
        bytes_read=np.zeros(count, np.int64),
        extent=np.zeros(count, np.int64),
        first_read_ns=np.full(count, NEVER),
        last_read_ns=np.zeros(count, np.int64),
        is_mapped=np.zeros(count, np.bool_),
        is_written=np.zeros(count, np.bool_),
    )
    if (totals := trace.totals) is not None:
        usage.is_written[totals["file"][totals["bytes_written"] > 0]] = True
        rows = totals[totals["bytes_read"] > 0]
        np.add.at(usage.bytes_read, rows["file"], rows["bytes_read"])
        np.maximum.at(usage.extent, rows["file"], rows["read_extent"])
        np.minimum.at(usage.first_read_ns, rows["file"], rows["first_read_ns"])
        np.maximum.at(usage.last_read_ns, rows["file"], rows["last_read_ns"])
        return usage
    for events in calls(trace, np.ones(count, np.bool_), Op.READ, Op.WRITE, Op.MMAP):
        usage.is_written[events.file[events.op == Op.WRITE]] = True
        reads = events[(events.op == Op.READ) & (events.result > 0)]
        maps = events[events.op == Op.MMAP]
        np.add.at(usage.bytes_read, reads.file, reads.result.astype(np.int64))
        usage.is_mapped[maps.file] = True
        for part, lengths in ((reads, reads.result), (maps, maps.requested)):
            np.maximum.at(usage.extent, part.file, part.offset + lengths)
            np.minimum.at(usage.first_read_ns, part.file, part.start_ns)
            np.maximum.at(usage.last_read_ns, part.file, part.start_ns)
    is_sized = usage.is_mapped & (trace.files.size > 0)  # LMDB maps far more than its file holds.
    usage.extent[is_sized] = np.minimum(usage.extent[is_sized], trace.files.size[is_sized])
    return usage
