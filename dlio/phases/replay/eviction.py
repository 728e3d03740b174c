"""Finds where a job comes back to its data, so that a replay's later epochs are read from the storage too."""

import numpy as np
from numpy.typing import NDArray

from dlio._native.columns import Ints
from dlio.traces.model import Events, Op
from dlio.traces.repeats import previous_alike

# What was read within this share of the data stays in memory, as it would with a dataset far larger than that. A file's
# header and an index are read again so soon.
_KEPT_SHARE = 0.02
_BLOCK_READS = 1 << 16


def evicting_reads(events: Events, is_local: NDArray[np.bool_]) -> Ints:
    """Return the reads before which their file has to be evicted. `is_local` tells the events of one host.

    A file that the job writes is left alone, since only a sync that the job did not make could evict it.
    """
    is_written = np.zeros(int(events.file.max()) + 1, np.bool_)
    is_written[events.file[events.are(Op.WRITE)]] = True
    reads = np.flatnonzero(is_local & events.are(Op.READ) & (events.result > 0) & ~is_written[events.file])
    files = events.file[reads]
    earlier = previous_alike(events.offset[reads], files)
    sizes = events.result[reads]
    kept_bytes = _KEPT_SHARE * int(sizes[earlier < 0].sum(dtype=np.int64))
    bytes_so_far = np.cumsum(sizes, dtype=np.int64)
    returns = np.flatnonzero((earlier >= 0) & (bytes_so_far - bytes_so_far[earlier] > kept_bytes))
    evicted_at = [0] * len(is_written)
    is_evicting = np.zeros(len(reads), np.bool_)
    for first in range(0, len(returns), _BLOCK_READS):
        block = returns[first : first + _BLOCK_READS]
        for read, file, before in zip(block.tolist(), files[block].tolist(), earlier[block].tolist(), strict=True):
            if before >= evicted_at[file]:
                evicted_at[file] = read
                is_evicting[read] = True
    return reads[is_evicting]
