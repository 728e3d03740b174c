from libc.stdint cimport int64_t, uint8_t

cdef enum:
    # The encodings, in the order of ENCODINGS.
    UTF_8 = 0
    WINDOWS_1252 = 1
    UTF_16_LE = 2
    UTF_16_BE = 3


cdef const uint8_t* line_end(const uint8_t* start, const uint8_t* end, int64_t encoding) noexcept nogil
