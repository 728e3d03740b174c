cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from dlio._native.histogram cimport Histogram
from dlio._native.paths cimport Paths


@cython.final
cdef class Meter:
    cdef public int64_t bytes_read, opens
    cdef public Histogram reads
    cdef int64_t file, since_ns  # of the call under way; since_ns is 0 between calls


@cython.final
cdef class Throttle:
    cdef int64_t latency_ns, link_free_ns
    cdef double ns_per_byte
    cdef readonly bint active

    cdef int64_t due_ns(self, int64_t began, int64_t took, int64_t length) noexcept nogil


cdef class Reader:
    cdef Paths paths
    cdef Throttle throttle
    cdef int32_t* descriptors
    cdef int64_t transfer_size, most_open, open_now
    cdef int32_t stopped

    cdef int open_path(self, int64_t file, Meter meter) noexcept nogil
    cdef int descriptor(self, int64_t file, bint* once, Meter meter) noexcept nogil
    cdef int move(
        self, int fd, uint8_t* out, int64_t offset, int64_t length, Meter meter, int64_t* moved, int64_t* late,
    ) noexcept nogil
    cdef bint read_one(self, int64_t file, uint8_t* out, int64_t offset, int64_t length, Meter meter) noexcept nogil
    cdef void close_file(self, int64_t file) noexcept nogil
