"""Parses the parts of a Parquet footer that locate data."""

import numpy as np

from dlio.errors import CorruptDataError

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from dlio._native.thrift cimport (
    BINARY, I32, I64, LIST, STOP, STRUCT, Cursor, advance, integer, list_length, next_field, skip, varint
)

cdef enum:
    CHUNK_FIELDS = 12
    CHUNK_FIGURES = 7  # the numbers that `row_groups` returns for each chunk


def schema_elements(const uint8_t[::1] footer):
    """Return each element of a footer's schema as (before, count, after, repetition).

    Its bytes are split around its count of children. A leaf has the count None, and all of its bytes are in `before`.
    """
    cdef Cursor cursor = Cursor(&footer[0], &footer[0] + footer.shape[0], False)
    cdef const uint8_t* start
    cdef int64_t number = 0
    cdef int kind = next_field(&cursor, &number)
    while kind and (number != 2 or kind != LIST):
        skip(&cursor, kind, 0)
        kind = next_field(&cursor, &number)
    cdef uint64_t left = list_length(&cursor, &kind) if kind else 0
    elements = []
    while left and not cursor.broken:
        start = cursor.at
        number = 0
        left -= 1
        before = None
        children = None
        repetition = 0
        kind = next_field(&cursor, &number)
        while kind:
            if number == 5 and kind == I32:
                before = start[:cursor.at - start]
                children = integer(&cursor)
                start = cursor.at
            elif number == 3 and kind == I32:
                repetition = integer(&cursor)
            else:
                skip(&cursor, kind, 0)
            kind = next_field(&cursor, &number)
        rest = start[:cursor.at - start]
        elements.append((rest, None, b"", repetition) if before is None else (before, children, rest, repetition))
    if cursor.broken or not elements:
        raise CorruptDataError(cursor.at - &footer[0], "the footer has no schema")
    return elements


cdef int64_t read_encodings(Cursor* cursor) noexcept nogil:
    # Return a bit for each encoding in a list. Bit 62 stands for all that are higher.
    cdef int kind = STOP
    cdef int64_t bits = 0
    cdef uint64_t left = list_length(cursor, &kind)
    while left and not cursor.broken:
        if kind == I32:
            bits |= 1LL << min(<uint64_t>integer(cursor), 62ULL)
        else:
            skip(cursor, kind, 1)
        left -= 1
    return bits


cdef void read_chunk(Cursor* cursor, int64_t* fields, bint inner) noexcept nogil:
    # Store the integers of a ColumnChunk's metadata in `fields`, by Thrift field number. fields[0] gets the length of
    # its file_path, which is set if the data lies in another file. The list of encodings becomes a set of bits.
    cdef int64_t number = 0
    cdef int kind = next_field(cursor, &number)
    while kind:
        if inner and kind in (I32, I64) and 0 < number < CHUNK_FIELDS:
            fields[number] = integer(cursor)
        elif inner and kind == LIST and number == 2:
            fields[number] = read_encodings(cursor)
        elif not inner and kind == STRUCT and number == 3:
            read_chunk(cursor, fields, True)
        elif not inner and kind == BINARY and number == 1:
            fields[0] = varint(cursor)
            advance(cursor, fields[0])
        else:
            skip(cursor, kind, 0)
        kind = next_field(cursor, &number)


cdef int64_t read_group(Cursor* cursor, const uint8_t* wanted, uint64_t leaves, int64_t* out) noexcept nogil:
    # Write the figures of a row group's wanted chunks to `out`. Return its count of rows, or -1 if it is incomplete.
    cdef int64_t fields[CHUNK_FIELDS]
    cdef int64_t number = 0
    cdef int64_t rows = -1
    cdef uint64_t leaf
    cdef bint seen = False
    cdef int kind = next_field(cursor, &number)
    while kind:
        if number == 1 and kind == LIST:
            if seen or list_length(cursor, &kind) != leaves:
                return -1
            seen = True
            for leaf in range(leaves):
                if not wanted[leaf]:
                    skip(cursor, STRUCT, 0)
                    continue
                memset(fields, -1, sizeof(fields))
                read_chunk(cursor, fields, False)
                # A chunk begins at its dictionary page, if it has one.
                out[0] = fields[11] if 0 < fields[11] < fields[9] else fields[9]
                out[1] = fields[7]
                out[2] = fields[5]
                out[3] = fields[4]
                out[4] = fields[6]
                out[5] = fields[0] > 0
                out[6] = fields[2] & ~(1ULL << 63)
                out += CHUNK_FIGURES
        elif number == 3 and kind == I64:
            rows = integer(cursor)
        else:
            skip(cursor, kind, 0)
        kind = next_field(cursor, &number)
    return rows if seen else -1


cdef uint64_t to_row_groups(Cursor* cursor, const uint8_t** start) noexcept nogil:
    # Move the cursor to a footer's first row group, and return their count. `start` is set to the list's header.
    cdef int64_t number = 0
    cdef int kind = next_field(cursor, &number)
    while kind and (number != 4 or kind != LIST):
        skip(cursor, kind, 0)
        kind = next_field(cursor, &number)
    start[0] = cursor.at
    cdef uint64_t length = list_length(cursor, &kind) if kind else 0
    if kind == STOP and cursor.at == start[0] or length > <uint64_t>(cursor.end - cursor.at):
        advance(cursor, <uint64_t>-1)
    return 0 if cursor.broken else length


def without_row_groups(const uint8_t[::1] footer):
    """Return a footer with its list of row groups emptied."""
    cdef Cursor cursor = Cursor(&footer[0], &footer[0] + footer.shape[0], False)
    cdef const uint8_t* start = NULL
    cdef uint64_t left
    with nogil:
        left = to_row_groups(&cursor, &start)
        while left and not cursor.broken:
            skip(&cursor, STRUCT, 0)
            left -= 1
    if cursor.broken:
        raise CorruptDataError(start - &footer[0], "it has no whole list of row groups")
    return (&footer[0])[:start - &footer[0]] + b"\x0c" + cursor.at[:cursor.end - cursor.at]


def row_groups(const uint8_t[::1] footer, const uint8_t[::1] wanted):
    """Return each row group's count of rows, and a table of chunks by group and `wanted` leaf.

    A chunk's entry has its offset, size, count of values, codec and decoded size, each -1 if absent. Then come whether
    it lies in another file, and a bit for each of its encodings.
    """
    cdef Cursor cursor = Cursor(&footer[0], &footer[0] + footer.shape[0], False)
    cdef const uint8_t* start = NULL
    cdef Py_ssize_t group
    cdef Py_ssize_t groups = to_row_groups(&cursor, &start)
    if cursor.broken or groups * wanted.shape[0] > footer.shape[0]:
        raise CorruptDataError(start - &footer[0], "it has no whole list of row groups")
    counts = np.empty(groups, np.int64)
    chunks = np.empty((groups, np.count_nonzero(wanted), CHUNK_FIGURES), np.int64)
    cdef int64_t[::1] rows = counts
    cdef int64_t[:, :, ::1] out = chunks
    with nogil:
        for group in range(groups):
            rows[group] = read_group(&cursor, &wanted[0], wanted.shape[0], &out[group, 0, 0])
            if rows[group] < 0:
                advance(&cursor, <uint64_t>-1)
    if cursor.broken:
        raise CorruptDataError(start - &footer[0], "a row group lacks its columns or its count of rows")
    return counts, chunks
