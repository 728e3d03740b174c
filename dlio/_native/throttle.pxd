cimport cython
from libc.stdint cimport int64_t

cdef enum:
    LONGEST_NAP_NS = 20000000  # how long a throttled wait may take to notice a stop


@cython.final
cdef class Throttle:
    cdef int64_t latency_ns, link_free_ns
    cdef double ns_per_byte
    cdef readonly bint active

    cdef int64_t due_ns(self, int64_t began, int64_t took, int64_t length) noexcept nogil
