cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t


@cython.final
cdef class Content:
    cdef readonly uint64_t key
    cdef int64_t group, distinct, least_grain
    cdef double noise, unique

    cdef int64_t origin(self, int64_t sample) noexcept nogil
    cdef int64_t period(self, int64_t size) noexcept nogil
    cdef void thin(self, uint8_t* out, int64_t length, int64_t sample, int64_t offset, int64_t size) noexcept nogil
    cdef void put(self, uint8_t* out, int64_t length, int64_t sample, int64_t offset, int64_t size) noexcept nogil


cdef int64_t first_difference(const uint8_t* found, const uint8_t* wanted, int64_t length) noexcept nogil
