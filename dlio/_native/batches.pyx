"""Cuts the queue's windows into batches. In Python, that held the GIL for a tenth of the time of small batches."""

cimport cython
from libc.stdint cimport int64_t

from dlio._native.clock cimport now_ns

cdef enum:
    # So many batches are made in one go. One at a time, each would cost several times more, because a step leaves the
    # CPU's caches cold.
    MADE_AT_ONCE = 256


cdef class BatchRows:
    """Some rows of a table of samples, the buffers that they point into, and what gives their types."""

    cdef object rows
    cdef Py_ssize_t first
    cdef bint is_cut  # whether `rows` has only these rows, or else those of a whole item
    cdef readonly Py_ssize_t _count
    cdef readonly object _buffers, _delivery

    def __init__(self, table, buffers, delivery):
        self.rows = table
        self.is_cut = True
        self._count = len(table)
        self._buffers = buffers
        self._delivery = delivery

    def __len__(self):
        return self._count

    @property
    def _table(self):
        if not self.is_cut:
            self.rows = self.rows[self.first:self.first + self._count]
            self.is_cut = True
        return self.rows


@cython.final
cdef class BatchCutter:
    """Takes items from a queue with `get`, and gives their batches, as objects of a subclass `kind` of `BatchRows`.

    It calls `release` with an item's room as its last batch is taken.
    """

    cdef object get, release, delivery
    cdef type kind
    cdef Py_ssize_t batch_size, position, end
    cdef tuple item  # the fields of the `ReadyBatches` that is being cut, or None
    cdef double queued_at
    cdef readonly list prefetched  # batches that are made and not taken, the next one last
    cdef readonly int64_t sample_bytes  # of all items so far
    cdef readonly double queued_seconds  # in which at least one batch lay ready

    def __init__(self, get, release, type kind not None, delivery, Py_ssize_t batch_size):
        self.get = get
        self.release = release
        self.kind = kind
        self.delivery = delivery
        self.batch_size = batch_size
        self.prefetched = []

    cdef BatchRows batch_at(self, Py_ssize_t first):
        cdef type kind = self.kind
        cdef BatchRows batch = kind.__new__(kind)
        batch.rows = self.item[0]
        batch.first = first
        batch._count = min(self.batch_size, self.end - first)
        batch._buffers = self.item[1]
        batch._delivery = self.delivery
        return batch

    def take(self, check):
        """Return the next batch, or None after the last."""
        if self.prefetched:
            return self.prefetched.pop()
        if self.item is None:
            queued = self.get(check)
            if queued is None:
                return None
            self.item = tuple(queued[0])
            self.position = 0
            self.end = len(self.item[0])
            self.queued_at = max(queued[1], self.queued_at)
            self.sample_bytes += self.item[4]
        # The last batch is left out here, because taking it frees the room in the queue.
        cdef Py_ssize_t count = min((self.end - self.position - 1) // self.batch_size, <Py_ssize_t>MADE_AT_ONCE)
        cdef Py_ssize_t number
        if count > 0:
            for number in range(count - 1, -1, -1):
                self.prefetched.append(self.batch_at(self.position + number * self.batch_size))
            self.position += count * self.batch_size
            return self.prefetched.pop()
        batch = self.batch_at(self.position)
        item = self.item
        self.item = None
        cdef double now = now_ns() * 1e-9
        self.queued_seconds += now - self.queued_at
        self.queued_at = now
        self.release(item[2], item[3])
        return batch

    @property
    def batches_left(self):
        """Of the item that is being cut."""
        cdef Py_ssize_t rows = 0 if self.item is None else self.end - self.position
        return len(self.prefetched) + (rows + self.batch_size - 1) // self.batch_size

    def drop_rest(self):
        """Forget the item that is being cut. Return the table of its samples that were not taken, or None."""
        rest = None if self.item is None else self.item[0][self.position - len(self.prefetched) * self.batch_size:]
        self.item = None
        self.prefetched.clear()
        return rest
