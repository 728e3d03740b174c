"""Reads Parquet's hybrid encoding of levels and dictionary indices: runs that repeat a value, or pack bits."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from dlio._native.thrift cimport Cursor, advance, varint

cdef extern from "bit_packing.h" nogil:
    void unpack_eights(const uint8_t* packed, uint32_t* out, int64_t eights, int bits)
    bint look_up(
        const uint8_t* entries, uint32_t entry_count, const uint32_t* indices, int64_t count, uint8_t* out,
        int64_t width,
    )


cdef struct Hybrid:
    Cursor cursor  # at the run that follows the current one
    int bits  # of each value, up to 32
    int64_t left  # the values that remain of the current run
    uint32_t value  # of a run that repeats one
    const uint8_t* packed  # the start of a run of packed bits, or NULL
    int64_t next_bit  # within `packed`


cdef inline Hybrid hybrid_of(const uint8_t* data, int64_t size, int bits) noexcept nogil:
    return Hybrid(Cursor(data, data + size, False), bits, 0, 0, NULL, 0)


cdef inline Hybrid all_zeros(int64_t count) noexcept nogil:
    return Hybrid(Cursor(NULL, NULL, False), 0, count, 0, NULL, 0)


cdef inline bint has_values(Hybrid* runs) noexcept nogil:
    # Begin the next run if the current one is used up. Return False at the end of the data.
    cdef Cursor* cursor = &runs.cursor
    cdef uint32_t header
    cdef int64_t size
    if runs.left:
        return True
    header = <uint32_t>varint(cursor)
    runs.value = 0
    runs.packed = NULL
    runs.left = header >> 1
    if not header & 1:
        size = (runs.bits + 7) >> 3
        advance(cursor, size)
        if cursor.broken:
            runs.left = 0
        while size and runs.left:
            runs.value = runs.value << 8 | (cursor.at - ((runs.bits + 7) >> 3))[size - 1]
            size -= 1
    elif runs.bits:
        size = runs.left * runs.bits
        runs.left *= 8
        if size > cursor.end - cursor.at:  # Some writers leave out the padding of the last eight values, but no more.
            runs.left = (cursor.end - cursor.at) * 8 // runs.bits * (size - (cursor.end - cursor.at) < runs.bits)
            size = cursor.end - cursor.at
        runs.packed = cursor.at
        runs.next_bit = 0
        cursor.at += size
    else:
        runs.left *= 8
    return runs.left > 0


cdef inline void unpack(Hybrid* runs, uint32_t* out, int64_t count) noexcept nogil:
    # Take `count` values, which the current run must have.
    cdef int64_t i, eights
    cdef uint64_t word
    cdef int64_t bits = runs.bits
    cdef int64_t bit = runs.next_bit
    cdef uint64_t mask = (1ULL << bits) - 1
    cdef uint32_t value = runs.value
    cdef const uint8_t* packed = runs.packed
    runs.left -= count
    if not packed:
        for i in range(count):
            out[i] = value
        return
    cdef int64_t size = runs.cursor.end - packed
    runs.next_bit += count * bits
    while count:
        if not bit & 7 and count >= 8 and (bit >> 3) + bits + 8 <= size:
            eights = count >> 3
            if (runs.next_bit >> 3) + 8 > size:
                eights = min(eights, (size - 8 - (bit >> 3)) // bits)
            unpack_eights(packed + (bit >> 3), out, eights, bits)
            out += 8 * eights
            count -= 8 * eights
            bit += 8 * eights * bits
            continue
        if (bit >> 3) + 8 <= size:
            memcpy(&word, packed + (bit >> 3), 8)
        else:
            word = 0
            memcpy(&word, packed + (bit >> 3), size - (bit >> 3))
        out[0] = word >> (bit & 7) & mask
        out += 1
        count -= 1
        bit += bits
