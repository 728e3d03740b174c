from libc.stdint cimport uint8_t, uint64_t

cdef extern from "splitmix.h" nogil:
    uint64_t mix "splitmix"(uint64_t x) noexcept


cdef inline uint64_t draw(uint64_t key, uint64_t counter) noexcept nogil:
    return mix(key + (counter + 1) * 0x9E3779B97F4A7C15ULL)


cdef void fill_bytes(uint8_t* out, size_t length, uint64_t key, uint64_t sample, uint64_t offset) noexcept nogil
