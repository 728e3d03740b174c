# Unsigned varints: seven bits a byte, low bits first. Only dlio's own data is read, so lengths are not checked.

from libc.stdint cimport uint8_t, uint64_t

cdef enum:
    LONGEST_VARINT = 10


cdef inline uint8_t* put_varint(uint8_t* out, uint64_t number) noexcept nogil:
    while number >= 128:
        out[0] = number & 127 | 128
        out += 1
        number >>= 7
    out[0] = number
    return out + 1


cdef inline uint64_t take_varint(const uint8_t** at) noexcept nogil:
    cdef uint64_t number = 0
    cdef int shift = 0
    cdef uint8_t byte = 128
    while byte >= 128:
        byte = at[0][0]
        at[0] += 1
        number |= <uint64_t>(byte & 127) << shift
        shift += 7
    return number
