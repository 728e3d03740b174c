# What the kernels for lines of text share: the characters of UTF-8, and a check of their tables.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from dlio._native.tables cimport AT, LENGTH

cdef extern from *:
    const uint64_t HIGH_BITS "0x8080808080808080ULL"

cdef enum:
    REPLACEMENT = 0xFFFD


cdef inline int check_places(const int64_t[:, ::1] rows, int64_t size) except -1:
    cdef Py_ssize_t i
    for i in range(rows.shape[0]):
        if not (rows[i, AT] >= 0 and 0 <= rows[i, LENGTH] <= size - rows[i, AT]):
            raise ValueError(f"row {i} is not in the buffer")
    return 0


cdef inline int character_bytes(const uint8_t* at, const uint8_t* end) noexcept nogil:
    # Return the length of the character at `at`, which is before `end`, or 0 if there is no valid one.
    cdef uint8_t first = at[0]
    if first < 0x80:
        return 1
    if first < 0xC2 or first > 0xF4 or end - at < 2 or at[1] & 0xC0 != 0x80:
        return 0
    if first < 0xE0:
        return 2
    if end - at < 3 or at[2] & 0xC0 != 0x80 or (first == 0xE0 and at[1] < 0xA0) or (first == 0xED and at[1] > 0x9F):
        return 0
    if first < 0xF0:
        return 3
    if end - at < 4 or at[3] & 0xC0 != 0x80 or (first == 0xF0 and at[1] < 0x90) or (first == 0xF4 and at[1] > 0x8F):
        return 0
    return 4


cdef inline uint32_t joined_surrogates(uint32_t high, uint32_t low) noexcept nogil:
    # Return the character that two units of UTF-16 stand for, or REPLACEMENT if they are no pair.
    if 0xD800 <= high < 0xDC00 <= low < 0xE000:
        return 0x10000 + ((high - 0xD800) << 10) + low - 0xDC00
    return REPLACEMENT


cdef inline uint8_t* put_character(uint8_t* out, uint32_t character) noexcept nogil:
    # Write up to four bytes, and return their end.
    if character < 0x80:
        out[0] = character
        return out + 1
    cdef int length = 2 if character < 0x800 else 3 if character < 0x10000 else 4
    cdef int i
    for i in range(length - 1, 0, -1):
        out[i] = 0x80 | character & 0x3F
        character >>= 6
    out[0] = <uint8_t>(0xF00 >> length | character)
    return out + length
