cimport cython
from libc.stdint cimport int64_t


cdef struct Cut:
    # Where a job begins in the three tables.
    int64_t request, piece, sample


@cython.final
cdef class RequestRules:
    cdef const int64_t[:] counts
    cdef const int64_t[:] file_bytes
    cdef bint sized
    cdef int64_t longest, widest_gap, threads
    cdef readonly int64_t block
    cdef bint streams

    cdef int64_t cover(
        self, const int64_t* samples, int64_t* pieces, int64_t first, int64_t end, int64_t* requests, int64_t* used
    ) noexcept nogil
    cdef int64_t most_jobs(self, int64_t requests) noexcept nogil
    cdef int64_t most_jobs_of_any(self) noexcept nogil
    cdef int64_t cut(self, const int64_t* pieces, const int64_t* requests, int64_t count, Cut* cuts) noexcept nogil
