cimport cython
from libc.stdint cimport int64_t, uint8_t

from dlio._native.histogram cimport Histogram
from dlio._native.spans cimport Track

cdef extern from "tick_clock.h" nogil:
    ctypedef struct TickClock:
        pass
    void check_ticks()
    int64_t tick_clock_ns(TickClock* clock)

cdef enum:
    CACHE_LINE = 64


@cython.final
cdef class Meter:
    cdef uint8_t[CACHE_LINE] before  # The meters of several threads lie side by side, and must share no cache line.
    cdef public int64_t bytes_read
    cdef readonly int64_t moved_at_ns  # when the last read ended
    cdef readonly Histogram opens, reads
    cdef int64_t file, since_ns  # of the call under way; since_ns is 0 between calls
    cdef public Track track  # the trace's track for this thread, or None
    cdef TickClock clock
    cdef uint8_t[CACHE_LINE] after

    cdef int64_t time_ns(self) noexcept nogil

    cdef inline void opened(self, int64_t slot, int64_t began, int64_t ended, int64_t file) noexcept nogil:
        self.opens.record(ended - began)
        if self.track is not None:
            self.track.call("open", slot, began, ended, file, 0, -1)

    cdef inline void moved(
        self, int64_t slot, int64_t began, int64_t ended, int64_t file, int64_t offset, int64_t size
    ) noexcept nogil:
        self.reads.record(ended - began)
        self.moved_at_ns = ended
        self.bytes_read += size
        if self.track is not None:
            self.track.call("read", slot, began, ended, file, offset, size)
