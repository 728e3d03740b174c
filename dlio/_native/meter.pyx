"""The counts and times of one thread's calls to storage."""

cimport cython
from libc.stdint cimport int64_t

from dlio._native.atomics cimport shared_load
from dlio._native.clock cimport now_ns
from dlio._native.histogram cimport Histogram

check_ticks()


@cython.final
cdef class Meter:
    """Counts and times the opens and reads of one thread."""

    def __init__(self):
        self.opens = Histogram()
        self.reads = Histogram()

    cdef int64_t time_ns(self) noexcept nogil:
        return tick_clock_ns(&self.clock)

    def begin(self, int64_t file):
        """Note that a call on `file` has begun, so that a stall can be seen. `Reader` does this itself."""
        self.file = file
        self.since_ns = now_ns()

    def end(self):
        self.since_ns = 0

    def count_open(self, int64_t file, double began):
        """Count an open that has just ended. `began` is by time.monotonic."""
        self.opened(0, <int64_t>(began * 1e9), now_ns(), file)

    def count_read(self, int64_t file, double began, int64_t offset, int64_t size):
        self.moved(0, <int64_t>(began * 1e9), now_ns(), file, offset, size)

    def waiting(self):
        """Return the file and the seconds so far of the call under way. The seconds are 0 if there is none."""
        cdef int64_t since = shared_load(&self.since_ns)
        return self.file, (now_ns() - since) * 1e-9 if since else 0.0
