from libc.stdint cimport int64_t

cdef enum:
    PATH_BYTES = 4096


cdef class Paths:
    cdef readonly int64_t count

    cdef bint spell(self, int64_t file, char* out) noexcept nogil
