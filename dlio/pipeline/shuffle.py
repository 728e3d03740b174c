"""The shuffle buffer of `stream` access."""

import numpy as np

from dlio._native.buffers import Pool
from dlio._native.columns import BUFFER, LENGTH, WIDTH, Bytes
from dlio._native.copying import gather
from dlio._native.order import exchange, permute
from dlio.pipeline.batch import SampleTable

_ALIGNMENT = 16
# A buffer is emptied once less than this share of it is still wanted. Buffers then average about half full, and about
# a third of the samples are copied once.
_SPARSE = 1 / 4
PINNED_PER_BYTE = 2


class ShuffleBuffer:
    """A shuffle buffer like tf.data's: once it is full, each new sample replaces a random one, which is delivered.

    Only table rows move. The samples stay in the buffers that they were read into, but for the last few of each.
    """

    def __init__(self, size: int, seed: int, pool: Pool, key_count: int = 1) -> None:
        self.size = size
        self._seed = seed
        self._pool = pool
        self._held = np.zeros((size, key_count * WIDTH), np.int64)
        self._filled = 0
        self._buffers: dict[int, Bytes] = {}
        self._exchanged = 0
        self._compacted_at = 0

    def push(self, samples: SampleTable, *, last: bool) -> SampleTable:
        """Return the samples that these push out. After the `last` of them, return all the rest too."""
        self._buffers.update(samples.buffers)
        room = min(self.size - self._filled, len(samples.table))
        self._held[self._filled : self._filled + room] = samples.table[:room]
        self._filled += room
        leaving = samples.table[room:].copy()
        exchange(self._held, leaving, self._seed, self._exchanged)
        self._exchanged += len(leaving)
        if last:
            rest = self._held[permute(np.arange(self._filled), self._filled, self._seed)]
            buffers = self._buffers
            self._buffers = {}
            return SampleTable(np.concatenate((leaving, rest)), buffers)
        result = SampleTable.of(leaving, self._buffers)
        if self._exchanged - self._compacted_at > self.size // 8:
            self._compact()
        return result

    def _compact(self) -> None:
        """Let go of the buffers that are no longer wanted, and move the last samples out of the sparse ones."""
        self._compacted_at = self._exchanged
        held = self._held.reshape(-1, WIDTH)  # a row for each key of each sample
        serials, owners = np.unique(held[:, BUFFER], return_inverse=True)
        sizes = np.array([len(self._buffers[serial]) for serial in serials.tolist()])
        moving = (np.bincount(owners, held[:, LENGTH] + _ALIGNMENT) < _SPARSE * sizes)[owners]
        if moving.any():
            rows = held[moving]
            compacted = self._pool.take(int(rows[:, LENGTH].sum()) + _ALIGNMENT * len(rows))
            gather(self._buffers, rows, compacted, _ALIGNMENT)
            serial = -self._exchanged
            rows[:, BUFFER] = serial  # It is negative, so that it cannot be a window's.
            held[moving] = rows
            self._buffers[serial] = compacted
        self._buffers = SampleTable.of(self._held, self._buffers).buffers
