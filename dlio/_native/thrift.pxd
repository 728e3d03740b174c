"""A cursor over Thrift's compact protocol, which never passes the end of its bytes."""

from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef enum:
    STOP = 0
    TRUE = 1
    FALSE = 2
    BYTE = 3
    I16 = 4
    I32 = 5
    I64 = 6
    DOUBLE = 7
    BINARY = 8
    LIST = 9
    SET = 10
    STRUCT = 12
    MOST_DEPTH = 16


cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end
    bint broken  # set at the first error; the cursor then stays at the end and reads zeros


cdef inline void advance(Cursor* cursor, uint64_t length) noexcept nogil:
    cursor.broken |= length > <uint64_t>(cursor.end - cursor.at)
    cursor.at = cursor.end if cursor.broken else cursor.at + length


cdef inline uint8_t next_byte(Cursor* cursor) noexcept nogil:
    advance(cursor, 1)
    return 0 if cursor.broken else (cursor.at - 1)[0]


cdef inline uint64_t varint(Cursor* cursor) noexcept nogil:
    cdef uint64_t part
    cdef uint64_t value = 0
    cdef int shift
    for shift in range(0, 70, 7):
        part = next_byte(cursor)
        value |= (part & 0x7F) << shift
        if part < 0x80:
            return value
    advance(cursor, <uint64_t>-1)
    return 0


cdef inline int64_t integer(Cursor* cursor) noexcept nogil:
    cdef uint64_t value = varint(cursor)
    return <int64_t>(value >> 1) ^ -<int64_t>(value & 1)


cdef inline int next_field(Cursor* cursor, int64_t* number) noexcept nogil:
    # Read a field's header. Update `number`, and return the field's type or STOP.
    cdef uint8_t head = next_byte(cursor)
    if head & 15:
        number[0] = number[0] + (head >> 4) if head >> 4 else integer(cursor) & 0xFFFF
    return head & 15


cdef inline uint64_t list_length(Cursor* cursor, int* kind) noexcept nogil:
    cdef uint8_t head = next_byte(cursor)
    kind[0] = BYTE if head & 15 in (TRUE, FALSE) else head & 15
    return varint(cursor) if head >> 4 == 15 else head >> 4


cdef inline void skip(Cursor* cursor, int kind, int depth) noexcept nogil:
    cdef uint64_t left
    cdef int64_t number = 0
    if kind in (I16, I32, I64):
        varint(cursor)
    elif kind in (BYTE, DOUBLE, BINARY):
        advance(cursor, 1 if kind == BYTE else 8 if kind == DOUBLE else varint(cursor))
    elif kind in (LIST, SET) and depth < MOST_DEPTH:
        left = list_length(cursor, &kind)
        while left and not cursor.broken:
            skip(cursor, kind, depth + 1)
            left -= 1
    elif kind == STRUCT and depth < MOST_DEPTH:
        kind = next_field(cursor, &number)
        while kind:
            skip(cursor, kind, depth + 1)
            kind = next_field(cursor, &number)
    elif kind not in (TRUE, FALSE):
        advance(cursor, <uint64_t>-1)
