"""Reads Parquet's plain pages without pyarrow, and copies columns into rows."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memmove, memset

from dlio._native.thrift cimport I32, STRUCT, Cursor, advance, integer, next_field, skip

cdef enum:
    # Parquet's kinds of page, and its encodings.
    DATA_PAGE = 0
    DATA_PAGE_V2 = 3
    PLAIN = 0
    RLE = 3
    FIELDS = 8

    # The columns of a table of chunks, for `plain_rows`.
    CHUNK_AT = 0
    CHUNK_BYTES = 1
    VALUES_A_ROW = 2
    VALUE_BYTES = 3
    LEVELS = 4  # how many level streams, of repetition and of definition, precede a page's values
    WIDTH = 5  # the bytes of a row to keep

    BLOCK_BYTES = 16384  # rows are filled in blocks of this size, which stay in the L1 cache


cdef struct Header:
    # The 32-bit integers of a PageHeader or DataPageHeader, indexed by Thrift field number. -1 if absent.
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
    # Step over one page, and return the bytes of its values, which end where the page does. Return -1 unless the page
    # has plain values, no nulls and no checksum.
    cdef Header header, inner
    cdef uint32_t length
    cdef int level
    memset(&inner, -1, sizeof(Header))
    read_header(cursor, &header, &inner)
    cdef int64_t kind = header.fields[1]
    cdef int64_t size = header.fields[3]
    cdef int64_t values = inner.fields[1]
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
    # Return where the chunk's values begin, or NULL if it is not plain. With `join`, move the values of later pages up
    # against those of the first, so that all are contiguous.
    cdef Cursor cursor = Cursor(raw + chunk[CHUNK_AT], raw + chunk[CHUNK_AT] + chunk[CHUNK_BYTES], False)
    cdef uint8_t* first = NULL
    cdef int64_t size
    cdef int64_t total = 0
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
    const int64_t* bounds  # if set, row i is data[bounds[i]:bounds[i + 1]]
    int64_t step, width  # otherwise it is `width` bytes from data[i * step]


cdef inline void spread(
    uint8_t* out, int64_t out_step, const uint8_t* data, int64_t step, int64_t count, int64_t width
) noexcept nogil:
    while count >= 4:
        memcpy(out, data, width)
        memcpy(out + out_step, data + step, width)
        memcpy(out + 2 * out_step, data + 2 * step, width)
        memcpy(out + 3 * out_step, data + 3 * step, width)
        out += 4 * out_step
        data += 4 * step
        count -= 4
    while count:
        memcpy(out, data, width)
        out += out_step
        data += step
        count -= 1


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
        """Each column is (bytes, extent). The extent is the bytes of one row, or an array of the rows' bounds."""
        cdef const uint8_t[::1] data
        cdef const int64_t[::1] bounds
        self.count = count
        self.owners = []
        totals = None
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
            bounds = extent
            totals = extent - extent[0] + (0 if totals is None else totals)
            self.owners.append(bounds)
            self.add(&data[0], &bounds[0], 0, 0)
        if totals is not None:
            self.bounds = totals + self.row_bytes * np.arange(count + 1)
            self.varies = True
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
        # Return the first row that begins at `offset`, or -1.
        cdef int64_t middle
        cdef int64_t low = 0
        cdef int64_t high = self.count
        if not 0 <= offset <= self.size:
            return -1
        if not self.varies:
            return 0 if not offset else -1 if offset % self.row_bytes else offset // self.row_bytes
        while low < high:
            middle = (low + high) // 2
            if self.bounds[middle] < offset:
                low = middle + 1
            else:
                high = middle
        return low if self.bounds[low] == offset else -1

    cdef void copy_even(self, uint8_t* out, int64_t row, int64_t end) noexcept nogil:
        cdef int64_t count
        cdef int64_t across = self.row_bytes
        cdef const Leaf* leaf
        cdef const uint8_t* data
        cdef uint8_t* place
        cdef Py_ssize_t i
        while row < end:
            count = min(end - row, 1 + BLOCK_BYTES // across)
            place = out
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
            out += count * across
            row += count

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
        """Copy each range of bytes to its place in `out`. Return False if a range does not consist of whole rows."""
        cdef Py_ssize_t i
        cdef int64_t first = 0
        cdef int64_t end = 0
        if not starts.shape[0] == ends.shape[0] == places.shape[0]:
            raise ValueError("a start, an end and a place for each range")
        with nogil:
            for i in range(starts.shape[0]):
                first = self.row_at(starts[i])
                end = self.row_at(ends[i])
                if not (0 <= first <= end and 0 <= places[i] <= out.shape[0] - (ends[i] - starts[i])):
                    first = -1
                    break
                if self.varies:
                    self.copy_varying(&out[places[i]], first, end)
                else:
                    self.copy_even(&out[places[i]], first, end)
        return first >= 0


def plain_rows(uint8_t[::1] raw, const int64_t[:, ::1] chunks, int64_t count):
    """Return the rows of chunks whose values are plain and uncompressed.

    Otherwise return None, and leave `raw` alone.
    """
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
