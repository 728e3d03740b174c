"""Parquet: the little of its Thrift that locates data, and the copying of columns into rows."""

import numpy as np

from dlio.errors import DamageError

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memmove, memset

cdef enum:
    # The types of Thrift's compact protocol.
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

    # Parquet's kinds of page, and its encodings.
    DATA_PAGE = 0
    DATA_PAGE_V2 = 3
    PLAIN = 0
    RLE = 3
    FIELDS = 8
    CHUNK_FIELDS = 12
    CHUNK_FIGURES = 6  # that `row_groups` returns

    # The columns of a table of chunks, for `plain_rows`.
    CHUNK_AT = 0
    CHUNK_BYTES = 1
    VALUES_A_ROW = 2
    VALUE_BYTES = 3
    LEVELS = 4  # how many kinds of level, of repetition and of definition, come before a page's values
    WIDTH = 5  # the bytes of a row to keep

    BLOCK_BYTES = 16384  # of rows, which stay in the CPU's first cache while each column is added


cdef struct Cursor:
    const uint8_t* at
    const uint8_t* end
    bint broken  # from then on it is at its end, and reads zeros


cdef inline void advance(Cursor* cursor, uint64_t length) noexcept nogil:
    cursor.broken |= length > <uint64_t>(cursor.end - cursor.at)
    cursor.at = cursor.end if cursor.broken else cursor.at + length


cdef inline uint8_t next_byte(Cursor* cursor) noexcept nogil:
    advance(cursor, 1)
    return 0 if cursor.broken else cursor.at[-1]


cdef uint64_t varint(Cursor* cursor) noexcept nogil:
    cdef uint64_t value = 0, part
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
    # Return its type, or STOP.
    cdef uint8_t head = next_byte(cursor)
    if head & 15:
        number[0] = number[0] + (head >> 4) if head >> 4 else integer(cursor) & 0xFFFF
    return head & 15


cdef inline uint64_t list_length(Cursor* cursor, int* kind) noexcept nogil:
    cdef uint8_t head = next_byte(cursor)
    kind[0] = BYTE if head & 15 in (TRUE, FALSE) else head & 15
    return varint(cursor) if head >> 4 == 15 else head >> 4


cdef void skip(Cursor* cursor, int kind, int depth) noexcept nogil:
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


def schema_elements(const uint8_t[::1] footer):
    """Return each element of a footer's schema as (bytes before, count of children, bytes after).

    The count of a leaf is None, and all of its bytes come before.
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
        start, number, left, before, children = cursor.at, 0, left - 1, None, None
        kind = next_field(&cursor, &number)
        while kind:
            if number == 5 and kind == I32:
                before, children = start[:cursor.at - start], integer(&cursor)
                start = cursor.at
            else:
                skip(&cursor, kind, 0)
            kind = next_field(&cursor, &number)
        rest = start[:cursor.at - start]
        elements.append((rest, None, b"") if before is None else (before, children, rest))
    if cursor.broken or not elements:
        raise DamageError(cursor.at - &footer[0], "the footer has no schema")
    return elements


cdef void read_chunk(Cursor* cursor, int64_t* fields, bint inner) noexcept nogil:
    # Keep the integers of a ColumnChunk's metadata by their field numbers, and in place 0 whether it names a file.
    cdef int64_t number = 0
    cdef int kind = next_field(cursor, &number)
    while kind:
        if inner and kind in (I32, I64) and 0 < number < CHUNK_FIELDS:
            fields[number] = integer(cursor)
        elif not inner and kind == STRUCT and number == 3:
            read_chunk(cursor, fields, True)
        elif not inner and kind == BINARY and number == 1:
            fields[0] = varint(cursor)
            advance(cursor, fields[0])
        else:
            skip(cursor, kind, 0)
        kind = next_field(cursor, &number)


cdef int64_t read_group(Cursor* cursor, const uint8_t* wanted, uint64_t leaves, int64_t* out) noexcept nogil:
    # Return its count of rows, or -1 where it lacks that or its columns.
    cdef int64_t fields[CHUNK_FIELDS]
    cdef int64_t number = 0, rows = -1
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
                out[0] = fields[11] if 0 < fields[11] < fields[9] else fields[9]  # a dictionary comes first
                out[1], out[2], out[3], out[4], out[5] = fields[7], fields[5], fields[4], fields[6], fields[0] > 0
                out += CHUNK_FIGURES
        elif number == 3 and kind == I64:
            rows = integer(cursor)
        else:
            skip(cursor, kind, 0)
        kind = next_field(cursor, &number)
    return rows if seen else -1


cdef uint64_t to_row_groups(Cursor* cursor, const uint8_t** start) noexcept nogil:
    # Go into a footer's list of row groups, which begins at `start`, and return its length.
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
        raise DamageError(start - &footer[0], "it has no whole list of row groups")
    return (&footer[0])[:start - &footer[0]] + b"\x0c" + cursor.at[:cursor.end - cursor.at]


def row_groups(const uint8_t[::1] footer, const uint8_t[::1] wanted):
    """Return each row group's count of rows, and a table by group and `wanted` leaf.

    It has a chunk's offset, size, count of values, codec and decoded size, or -1, and whether it is in another file.
    """
    cdef Cursor cursor = Cursor(&footer[0], &footer[0] + footer.shape[0], False)
    cdef const uint8_t* start = NULL
    cdef Py_ssize_t group, groups = to_row_groups(&cursor, &start)
    if cursor.broken or groups * wanted.shape[0] > footer.shape[0]:
        raise DamageError(start - &footer[0], "it has no whole list of row groups")
    counts, chunks = np.empty(groups, np.int64), np.empty((groups, np.count_nonzero(wanted), CHUNK_FIGURES), np.int64)
    cdef int64_t[::1] rows = counts
    cdef int64_t[:, :, ::1] out = chunks
    with nogil:
        for group in range(groups):
            rows[group] = read_group(&cursor, &wanted[0], wanted.shape[0], &out[group, 0, 0])
            if rows[group] < 0:
                advance(&cursor, <uint64_t>-1)
    if cursor.broken:
        raise DamageError(start - &footer[0], "a row group lacks its columns or its count of rows")
    return counts, chunks


cdef struct Header:
    # By Thrift's field numbers: the 32-bit integers of a page's header, or of its kind's part. -1 if absent.
    int64_t fields[FIELDS]


cdef void read_header(Cursor* cursor, Header* header, Header* inner) noexcept nogil:
    cdef int64_t number = 0
    cdef int kind = next_field(cursor, &number)
    memset(header, -1, sizeof(Header))
    while kind:
        if kind == I32 and number < FIELDS:
            header.fields[number] = integer(cursor) & 0xFFFFFFFFLL
        elif kind == STRUCT and inner and number in (5, 8):
            read_header(cursor, inner, NULL)
        else:
            skip(cursor, kind, 0)
        kind = next_field(cursor, &number)


cdef int64_t plain_page(Cursor* cursor, int64_t levels, int64_t value_bytes) noexcept nogil:
    # Pass a page of plain values with no null and no checksum, and return the bytes of those. -1 for any other page.
    cdef Header header, inner
    cdef uint32_t length
    cdef int level
    memset(&inner, -1, sizeof(Header))
    read_header(cursor, &header, &inner)
    cdef int64_t kind = header.fields[1], size = header.fields[3], values = inner.fields[1]
    if cursor.broken or header.fields[4] != -1 or not 0 <= size <= cursor.end - cursor.at:
        return -1
    cdef Cursor page = Cursor(cursor.at, cursor.at + size, False)
    cursor.at += size
    if kind == DATA_PAGE_V2 and inner.fields[4] == PLAIN:
        advance(&page, inner.fields[5])
        advance(&page, inner.fields[6])
    elif kind == DATA_PAGE and inner.fields[2] == PLAIN:
        for level in range(levels):
            advance(&page, 4)
            if page.broken or inner.fields[3 + level] != RLE:
                return -1
            memcpy(&length, page.at - 4, 4)
            advance(&page, length)
    else:
        return -1
    size = page.end - page.at
    return -1 if page.broken or size % value_bytes or size // value_bytes != values else size


cdef const uint8_t* plain_chunk(uint8_t* raw, const int64_t* chunk, int64_t rows, bint join) noexcept nogil:
    # Return where the chunk's values begin, or NULL. `join` moves those of later pages up behind the first's.
    cdef Cursor cursor = Cursor(raw + chunk[CHUNK_AT], raw + chunk[CHUNK_AT] + chunk[CHUNK_BYTES], False)
    cdef uint8_t* first = NULL
    cdef int64_t total = 0, size
    while cursor.at < cursor.end:
        size = plain_page(&cursor, chunk[LEVELS], chunk[VALUE_BYTES])
        if size < 0:
            return NULL
        if not first:
            first = <uint8_t*>cursor.at - size
        elif join:
            memmove(first + total, cursor.at - size, size)
        total += size
    size = chunk[VALUES_A_ROW] * chunk[VALUE_BYTES]
    return first if total % size == 0 and total // size == rows else NULL


cdef struct Leaf:
    const uint8_t* data
    const int64_t* bounds  # row i is data[bounds[i]:bounds[i + 1]],
    int64_t step, width  # or else `width` bytes from data[i * step]


cdef inline void spread(
    uint8_t* out, int64_t out_step, const uint8_t* data, int64_t step, int64_t count, int64_t width
) noexcept nogil:
    while count >= 4:
        memcpy(out, data, width)
        memcpy(out + out_step, data + step, width)
        memcpy(out + 2 * out_step, data + 2 * step, width)
        memcpy(out + 3 * out_step, data + 3 * step, width)
        out, data, count = out + 4 * out_step, data + 4 * step, count - 4
    while count:
        memcpy(out, data, width)
        out, data, count = out + out_step, data + step, count - 1


@cython.final
cdef class Rows:
    """The columns of `count` rows, to be copied out as if the rows lay end to end."""

    cdef Leaf* leaves
    cdef Py_ssize_t leaf_count
    cdef int64_t count, row_bytes
    cdef const int64_t[::1] bounds  # of whole rows, where their lengths vary
    cdef bint varies
    cdef object owners
    cdef readonly int64_t size

    def __cinit__(self, int64_t count, list columns):
        """A column is its bytes and either their count in each row, or their bounds."""
        cdef const uint8_t[::1] data
        cdef const int64_t[::1] bounds
        self.count, self.owners, totals = count, [], None
        self.reserve(len(columns))
        for data, extent in columns:
            self.owners.append(data)
            if isinstance(extent, int):
                if count < 0 or extent < 0 or extent * count > data.shape[0]:
                    raise ValueError("a column is shorter than its rows")
                self.add(&data[0], NULL, extent, extent)
                continue
            if count < 0 or len(extent) != count + 1 or extent[count] > data.shape[0] or (
                np.diff(extent, prepend=0) < 0
            ).any():
                raise ValueError("a column's bounds are not within it")
            bounds, totals = extent, extent - extent[0] + (0 if totals is None else totals)
            self.owners.append(bounds)
            self.add(&data[0], &bounds[0], 0, 0)
        if totals is not None:
            self.bounds, self.varies = totals + self.row_bytes * np.arange(count + 1), True
            self.size = self.bounds[count]

    def __dealloc__(self):
        free(self.leaves)

    cdef reserve(self, Py_ssize_t leaves):
        free(self.leaves)
        self.leaves = <Leaf*>calloc(leaves + 1, sizeof(Leaf))
        if not self.leaves:
            raise MemoryError

    cdef void add(self, const uint8_t* data, const int64_t* bounds, int64_t step, int64_t width) noexcept nogil:
        self.leaves[self.leaf_count] = Leaf(data, bounds, step, width)
        self.leaf_count += 1
        self.row_bytes += width
        self.size = self.row_bytes * self.count

    cdef int64_t row_at(self, int64_t offset) noexcept nogil:
        # The first row that begins there, or -1.
        cdef int64_t low = 0, high = self.count, middle
        if not 0 <= offset <= self.size:
            return -1
        if not self.varies:
            return 0 if not offset else -1 if offset % self.row_bytes else offset // self.row_bytes
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.bounds[middle] < offset else (low, middle)
        return low if self.bounds[low] == offset else -1

    cdef void copy_even(self, uint8_t* out, int64_t row, int64_t end) noexcept nogil:
        cdef int64_t count, across = self.row_bytes
        cdef const Leaf* leaf
        cdef const uint8_t* data
        cdef uint8_t* place
        cdef Py_ssize_t i
        while row < end:
            count, place = min(end - row, 1 + BLOCK_BYTES // across), out
            for i in range(self.leaf_count):
                leaf = &self.leaves[i]
                data = leaf.data + row * leaf.step
                # A constant width makes each copy one instruction.
                if leaf.width == 4:
                    spread(place, across, data, leaf.step, count, 4)
                elif leaf.width == 8:
                    spread(place, across, data, leaf.step, count, 8)
                elif leaf.width == 2:
                    spread(place, across, data, leaf.step, count, 2)
                elif leaf.width == 1:
                    spread(place, across, data, leaf.step, count, 1)
                else:
                    spread(place, across, data, leaf.step, count, leaf.width)
                place += leaf.width
            out, row = out + count * across, row + count

    cdef void copy_varying(self, uint8_t* out, int64_t first, int64_t end) noexcept nogil:
        cdef int64_t row, start, length
        cdef const Leaf* leaf
        cdef Py_ssize_t i
        for row in range(first, end):
            for i in range(self.leaf_count):
                leaf = &self.leaves[i]
                start = leaf.bounds[row] if leaf.bounds else row * leaf.step
                length = leaf.bounds[row + 1] - start if leaf.bounds else leaf.width
                memcpy(out, leaf.data + start, length)
                out += length

    def row_bounds(self):
        """Return where each row begins, and where the last ends."""
        return np.asarray(self.bounds) if self.varies else self.row_bytes * np.arange(self.count + 1)

    def copy(self, const int64_t[:] starts, const int64_t[:] ends, const int64_t[:] places, uint8_t[::1] out):
        """Copy each range of bytes to its place in `out`. Return False if one is not of whole rows."""
        cdef Py_ssize_t i
        cdef int64_t first = 0, end = 0
        if not starts.shape[0] == ends.shape[0] == places.shape[0]:
            raise ValueError("a start, an end and a place for each range")
        with nogil:
            for i in range(starts.shape[0]):
                first, end = self.row_at(starts[i]), self.row_at(ends[i])
                if not (0 <= first <= end and 0 <= places[i] <= out.shape[0] - (ends[i] - starts[i])):
                    first = -1
                    break
                if self.varies:
                    self.copy_varying(&out[places[i]], first, end)
                else:
                    self.copy_even(&out[places[i]], first, end)
        return first >= 0


def plain_rows(uint8_t[::1] raw, const int64_t[:, ::1] chunks, int64_t count):
    """Return the rows of uncompressed chunks whose values can be used as they lie. Else None, with `raw` as it was."""
    cdef Rows rows = Rows(count, [])
    cdef Py_ssize_t i
    cdef const int64_t* chunk
    cdef int64_t end = 0
    cdef bint plain = True
    for i in range(chunks.shape[0]):
        chunk = &chunks[i, 0]
        if not (
            chunks.shape[1] > WIDTH and chunk[CHUNK_AT] >= end
            and 0 <= chunk[CHUNK_BYTES] <= raw.shape[0] - chunk[CHUNK_AT]
            and 0 < chunk[VALUES_A_ROW] < 1LL << 31 and 0 < chunk[VALUE_BYTES] < 1LL << 31
            and 0 < chunk[WIDTH] <= chunk[VALUES_A_ROW] * chunk[VALUE_BYTES] and 0 <= chunk[LEVELS] <= 2
        ):
            raise ValueError(f"chunk {i} is not one of those in the buffer")
        end = chunk[CHUNK_AT] + chunk[CHUNK_BYTES]
    rows.reserve(chunks.shape[0])
    rows.owners = raw
    with nogil:
        for i in range(chunks.shape[0]):
            plain = plain and plain_chunk(&raw[0], &chunks[i, 0], count, False) != NULL
        for i in range(chunks.shape[0] if plain else 0):
            chunk = &chunks[i, 0]
            rows.add(
                plain_chunk(&raw[0], chunk, count, True), NULL, chunk[VALUES_A_ROW] * chunk[VALUE_BYTES], chunk[WIDTH]
            )
    return rows if plain else None
