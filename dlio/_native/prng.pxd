from libc.stdint cimport uint8_t, uint64_t


cdef inline uint64_t mix(uint64_t x) noexcept nogil:
    # The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline uint64_t draw(uint64_t key, uint64_t counter) noexcept nogil:
    return mix(key + (counter + 1) * 0x9E3779B97F4A7C15ULL)


cdef void fill_bytes(uint8_t* out, size_t length, uint64_t key, uint64_t sample, uint64_t offset) noexcept nogil
