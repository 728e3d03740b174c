cimport cython
from libc.stdint cimport int64_t

from dlio._native.buffers cimport Pool
from dlio._native.plans cimport Job, Plan, Window
from dlio._native.ranges cimport RequestRules


@cython.final
cdef class PlannedWindows(Plan):
    cdef int64_t[:, ::1] samples, pieces, delivered
    cdef const int64_t[::1] places
    cdef object sample_table, piece_table, place_array, delivered_table, decode_in_python
    cdef list arrays
    cdef Pool pool
    cdef int64_t most_batches, largest_scratch_bytes
    cdef bint in_place, reordered

    cdef bint lay_out(self, RequestRules rules, bint copies, int64_t resized_bytes) noexcept nogil
    cdef int64_t place_copies(self, const Window* window) noexcept nogil
    cdef void use_scratch(self, Job* job, int core) noexcept nogil
    cdef buffer_of(self, Window* window)
