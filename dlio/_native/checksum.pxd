from libc.stdint cimport int64_t, uint8_t, uint32_t


cdef uint32_t extend_crc32c(uint32_t value, const uint8_t* data, size_t length) noexcept nogil
cdef uint32_t extend_crc32(uint32_t value, const uint8_t* data, size_t length) noexcept nogil


cdef enum:
    ZIP_CRC_AT = 14  # in a member's zip header


cdef uint32_t stated_crc(const uint8_t* zip_header, int64_t stated) noexcept nogil
