cimport cython
from libc.stdint cimport int32_t, int64_t


@cython.final
cdef class OpenPattern:
    cdef double opens_per_file
    cdef const int64_t[::1] header_reads, leading_reads
    cdef bint keeps_open, streams
    cdef int64_t epoch
    cdef int64_t[::1] requests  # for each file, how often `opens_again` was asked
    cdef int32_t[::1] kept  # between epochs, a reader's table of descriptors, each plus one

    cdef bint opens_again(self, int64_t file) noexcept nogil
