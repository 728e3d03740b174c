from libc.stdint cimport uint8_t, uint32_t


cdef uint32_t extend_crc32c(uint32_t value, const uint8_t* data, size_t length) noexcept nogil
cdef uint32_t extend_crc32(uint32_t value, const uint8_t* data, size_t length) noexcept nogil
