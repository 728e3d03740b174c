"""Turns the columns of a table into rows."""

import numpy as np

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memcpy

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) nogil

cdef extern from "transpose.h" nogil:
    void transpose_four(uint8_t* out, int64_t stride, const uint8_t** columns, int64_t count)
    void transpose_two(uint8_t* out, int64_t stride, const uint8_t** columns, int64_t count)
    void transpose_pair(uint8_t* out, int64_t stride, const uint8_t** columns, int64_t count)

cdef extern from "past_cache.h" nogil:
    void copy_past_cache(uint8_t* target, const uint8_t* source, size_t length)
    void finish_copies()

cdef enum:
    TILE_BYTES = 16384  # Rows are filled a tile at a time, which stays in the L1 cache.
    FEWEST_TILE_ROWS = 32  # With fewer, a column would give only a part of a cache line to each tile.
    LARGEST_TILE_BYTES = 65536
    LARGEST_CACHED_BYTES = 524288  # More rows than these would not stay in the core's cache until they are used.
    VARYING_TILE_ROWS = 256
    NEAR_ROWS = 4
    CACHE_LINE = 64
    MOST_PREFETCHED_BYTES = 2048
    # Shorter rows of one size are copied end to end, which costs less than a table of their places.
    SHORTEST_SCATTERED_ROW = 1024


cdef struct Source:
    # How far a column has been copied.
    const Piece* next_piece
    const uint8_t* at
    int64_t left  # in the current piece


cdef inline void copy_next(Source* source, uint8_t* out, int64_t size) noexcept nogil:
    while size > source.left:
        if source.left:
            memcpy(out, source.at, source.left)
        out += source.left
        size -= source.left
        source.at = source.next_piece.data
        source.left = source.next_piece.size
        source.next_piece += 1
    if size:
        memcpy(out, source.at, size)
    source.at += size
    source.left -= size


cdef inline void spread(uint8_t* out, int64_t stride, const uint8_t* data, int64_t count, int64_t width) noexcept nogil:
    while count >= 4:
        memcpy(out, data, width)
        memcpy(out + stride, data + width, width)
        memcpy(out + 2 * stride, data + 2 * width, width)
        memcpy(out + 3 * stride, data + 3 * width, width)
        out += 4 * stride
        data += 4 * width
        count -= 4
    while count:
        memcpy(out, data, width)
        out += stride
        data += width
        count -= 1


cdef void spread_next(Source* source, uint8_t* out, int64_t stride, int64_t count, int64_t width) noexcept nogil:
    cdef int64_t whole
    while count:
        whole = count if count * width <= source.left else source.left // width
        if not whole:
            copy_next(source, out, width)
            out += stride
            count -= 1
            continue
        # A constant width makes each copy one instruction.
        if width == 4:
            spread(out, stride, source.at, whole, 4)
        elif width == 8:
            spread(out, stride, source.at, whole, 8)
        elif width == 2:
            spread(out, stride, source.at, whole, 2)
        elif width == 1:
            spread(out, stride, source.at, whole, 1)
        else:
            spread(out, stride, source.at, whole, width)
        source.at += whole * width
        source.left -= whole * width
        out += whole * stride
        count -= whole


cdef inline void prefetch_next(const Source* source, int64_t size) noexcept nogil:
    # The CPU's own prefetcher cannot follow the streams of dozens of columns.
    cdef int64_t at = 0
    while at < min(size, source.left):
        prefetch(source.at + at)
        at += CACHE_LINE


cdef Py_ssize_t spread_several(
    const Column* columns, Source* sources, Py_ssize_t most, uint8_t* out, int64_t stride, int64_t count
) noexcept nogil:
    # Copy `count` rows of the first column, and of those after it that can share its stores. Return how many it copied.
    cdef const uint8_t* starts[4]
    cdef Py_ssize_t i
    cdef Py_ssize_t alike = 0
    cdef int64_t width = columns.width
    if width in (4, 8) and count % 4 == 0:
        while alike < min(most, 16 // width) and columns[alike].width == width and sources[alike].left >= count * width:
            starts[alike] = sources[alike].at
            alike += 1
    if alike < 2:
        if width:
            spread_next(sources, out, stride, count, width)
        return 1
    if alike == 4:
        transpose_four(out, stride, starts, count)
    elif width == 8:
        transpose_two(out, stride, starts, count)
    else:
        alike = 2
        transpose_pair(out, stride, starts, count)
    for i in range(alike):
        sources[i].at += count * width
        sources[i].left -= count * width
    return alike


cdef void interleave_even(
    const Column* columns, Source* sources, Py_ssize_t column_count, int64_t count, int64_t stride, uint8_t* out
) noexcept nogil:
    cdef Py_ssize_t i, copied, done
    cdef int64_t rows
    cdef uint8_t* place
    cdef uint8_t[LARGEST_TILE_BYTES] tile
    # The count is a multiple of 32, so that tiles seldom end within a cache line.
    cdef int64_t tile_rows = max(TILE_BYTES // stride // FEWEST_TILE_ROWS, 1) * FEWEST_TILE_ROWS
    cdef bint past_cache = count * stride > LARGEST_CACHED_BYTES and tile_rows * stride <= LARGEST_TILE_BYTES
    while count:
        rows = min(count, tile_rows)
        place = &tile[0] if past_cache else out
        i = 0
        while i < column_count:
            copied = spread_several(&columns[i], &sources[i], column_count - i, place, stride, rows)
            place += copied * columns[i].width
            i += copied
            for done in range(i - copied, i if columns[i - 1].width <= 8 else 0):
                prefetch_next(&sources[done], rows * columns[done].width)
        if past_cache:
            copy_past_cache(out, tile, rows * stride)
        out += rows * stride
        count -= rows
    finish_copies()


cdef void fill_null(uint8_t* out, int64_t size, uint64_t null) noexcept nogil:
    while size >= 8:
        memcpy(out, &null, 8)
        out += 8
        size -= 8
    memcpy(out, &null, size)


cdef void append_to_rows(
    const Column* column, Source* source, int64_t first, int64_t count, uint8_t** places
) noexcept nogil:
    cdef int64_t i, size
    cdef int64_t width = column.width
    if not column.bounds and width in (4, 8) and count * width <= source.left:
        for i in range(count):
            if width == 4:
                memcpy(places[i], source.at + 4 * i, 4)
            else:
                memcpy(places[i], source.at + 8 * i, 8)
            places[i] += width
        source.at += count * width
        source.left -= count * width
        return
    for i in range(count):
        size = column.bounds[first + i + 1] - column.bounds[first + i] if column.bounds else width
        if size:
            copy_next(source, places[i], size)
        elif width > 0:
            size = width
            fill_null(places[i], size, column.null)
        places[i] += size


cdef void interleave_varying(
    const Column* columns, Source* sources, Py_ssize_t column_count, Rows rows, uint8_t* out
) noexcept nogil:
    cdef uint8_t* places[VARYING_TILE_ROWS]
    cdef int64_t i, count
    cdef int64_t first = 0
    while first < rows.count:
        count = min(rows.count - first, <int64_t>VARYING_TILE_ROWS)
        for i in range(count):
            places[i] = out + rows.offset_of(first + i)
        for i in range(column_count):
            append_to_rows(&columns[i], &sources[i], first, count, places)
        first += count


cdef bint is_sound(Column* column, int64_t count) noexcept nogil:
    # Return whether the pieces hold just what the rows take. Drop bounds that say no more than the width does.
    cdef int64_t i, size
    cdef int64_t total = 0
    cdef bint has_nulls = False
    for i in range(column.piece_count):
        total += column.pieces[i].size
    if not column.bounds:
        return column.width >= 0 and total == count * column.width
    for i in range(count):
        size = column.bounds[i + 1] - column.bounds[i]
        if size < 0 or (size and column.width != VARYING and size != column.width):
            return False
        has_nulls |= size != column.width
    if total != column.bounds[count] - column.bounds[0]:
        return False
    if not has_nulls and column.width != VARYING:
        column.bounds = NULL
    return True


cdef bint lies_in(const Column* column, const uint8_t* data, int64_t size) noexcept nogil:
    # Return whether the pieces ascend within some data. Rows that shared a dictionary's entry would change together.
    cdef int64_t i
    cdef uintptr_t at = <uintptr_t>data
    for i in range(column.piece_count):
        if column.pieces[i].size:
            if <uintptr_t>column.pieces[i].data < at:
                return False
            at = <uintptr_t>column.pieces[i].data + column.pieces[i].size
    return at <= <uintptr_t>data + size


cdef bint find_starts(const Column* column, Rows rows, const uint8_t* data, int64_t* starts) noexcept nogil:
    # Note where each row lies in `data`. Return False if one lies in several pieces.
    cdef int64_t row, size
    cdef Source source = Source(column.pieces, data, 0)
    for row in range(rows.count):
        size = rows.offset_of(row + 1) - rows.offset_of(row)
        while size and not source.left:
            source = Source(source.next_piece + 1, source.next_piece.data, source.next_piece.size)
        if size > source.left:
            return False
        starts[row] = source.at - data if size else 0
        source.at += size
        source.left -= size
    return True


cdef inline bytes new_words(int64_t count):
    return PyBytes_FromStringAndSize(NULL, count * sizeof(int64_t))


cdef bint view_in_place(Rows rows, const Column* column, holder, int64_t alignment) except -1:
    # Let the rows of one column be views of `holder`, if they lie there and make up most of it.
    cdef Piece data = bytes_of(holder, False)
    cdef int64_t* starts
    cdef int64_t i
    cdef uintptr_t addresses = 0
    cdef bint found
    if not rows.size or 2 * rows.size < data.size or not holder.flags.writeable:
        return False
    rows.starts_owner = new_words(rows.count if column.piece_count > 1 else 0)
    starts = <int64_t*><char*>rows.starts_owner
    with nogil:
        found = lies_in(column, data.data, data.size)
        for i in range(column.piece_count if alignment > 1 else 0):
            addresses |= <uintptr_t>column.pieces[i].data
        found = found and not addresses % alignment
        if found and column.piece_count > 1:
            found = not 0 <= rows.stride < SHORTEST_SCATTERED_ROW and find_starts(column, rows, data.data, starts)
    if not found:
        rows.starts_owner = None
    elif column.piece_count == 1:
        rows.hold(holder[column.pieces.data - data.data:][:rows.size])
    else:
        rows.starts = starts
        rows.hold(holder)
    return found


cdef void add_up_bounds(const Column* columns, Py_ssize_t column_count, int64_t count, int64_t* bounds) noexcept nogil:
    cdef int64_t i, row
    cdef int64_t fixed = 0
    for i in range(column_count):
        fixed += max(columns[i].width, 0)
    for row in range(count + 1):
        bounds[row] = row * fixed
    for i in range(column_count):
        for row in range(count + 1 if columns[i].width == VARYING else 0):
            bounds[row] += columns[i].bounds[row] - columns[i].bounds[0]


cdef Rows measured(Column* columns, Py_ssize_t column_count, int64_t count, int64_t size):
    # Return `count` rows that have no data yet, or None if the columns are unsound or do not have `size` bytes.
    cdef Rows rows = Rows.__new__(Rows)
    cdef Py_ssize_t i
    cdef bint sound = True
    rows.count = count
    for i in range(column_count):
        rows.stride = VARYING if VARYING in (rows.stride, columns[i].width) else rows.stride + columns[i].width
    if rows.stride == VARYING:
        rows.bounds_owner = new_words(count + 1)
        rows.bounds = <int64_t*><char*>rows.bounds_owner
    with nogil:
        for i in range(column_count):
            sound = sound and is_sound(&columns[i], count)
        if sound and rows.bounds:
            add_up_bounds(columns, column_count, count, <int64_t*>rows.bounds)
    if not sound:
        return None
    rows.size = size
    return rows if rows.offset_of(count) == size else None


cdef interleave(const Column* columns, Py_ssize_t column_count, Rows rows, take):
    # Return a buffer from `take` with the rows of some sound columns.
    data = take(rows.size)
    cdef uint8_t[::1] out = data
    cdef uint8_t[::1] room = np.zeros(column_count * sizeof(Source), np.uint8)
    cdef Source* sources = <Source*>&room[0]
    cdef Py_ssize_t i
    cdef bint even = True
    if out.shape[0] < rows.size:
        raise ValueError("the buffer is too short for the rows")
    with nogil:
        for i in range(column_count):
            sources[i].next_piece = columns[i].pieces
            even = even and not columns[i].bounds
        if column_count == 1 and (even or columns.width == VARYING):
            copy_next(sources, &out[0], rows.size)
        elif not even:
            interleave_varying(columns, sources, column_count, rows, &out[0])
        elif rows.size:
            interleave_even(columns, sources, column_count, rows.count, rows.stride, &out[0])
    return data


cdef bint has_a_piece_of(holder, const Column* columns, Py_ssize_t column_count) except -1:
    cdef Piece data = bytes_of(holder, False)
    cdef int64_t i, piece
    for i in range(column_count):
        for piece in range(columns[i].piece_count):
            if <uintptr_t>columns[i].pieces[piece].data - <uintptr_t>data.data < <uintptr_t>data.size:
                return True
    return False


cdef bint put_off(Rows rows, const Column* columns, Py_ssize_t column_count, list holders, tables, take) except -1:
    # Let `rows` be made when they are first looked at, unless the columns take much more memory than they would.
    # `tables` holds the `columns` themselves, with their pieces and bounds.
    if 4 * len(tables) > rows.size:
        return False
    kept = [tables]
    for holder in holders:
        if has_a_piece_of(holder, columns, column_count):
            kept.append(holder)
    if 4 * sum(map(len, kept)) > 5 * rows.size:
        return False
    cdef DeferredRows deferred = DeferredRows.__new__(DeferredRows)
    deferred.columns = columns
    deferred.column_count = column_count
    deferred.holders = kept
    deferred.take = take
    deferred.sizes = Rows.__new__(Rows)
    deferred.sizes.count = rows.count
    deferred.sizes.size = rows.size
    deferred.sizes.stride = rows.stride
    deferred.sizes.bounds = rows.bounds
    deferred.sizes.bounds_owner = rows.bounds_owner
    rows.data = deferred
    return True


cdef int fill(Rows rows, const Column* columns, Py_ssize_t count, int64_t alignment, list holders, take) except -1:
    # Give `rows` their data. A single column stays where it is if one of `holders` has it, at a multiple of
    # `alignment`. Otherwise the rows are copied to a buffer from `take`.
    if count == 1 and (columns.width == VARYING or not columns.bounds):
        for holder in holders:
            if view_in_place(rows, columns, holder, alignment):
                return 0
    rows.hold(interleave(columns, count, rows, take))


@cython.final
cdef class DeferredRows:
    """Stands for the buffer of some rows, which is made from their decoded columns when it is first looked at."""

    cdef const Column* columns
    cdef Py_ssize_t column_count
    cdef list holders
    cdef Rows sizes
    cdef object take, data

    cdef made(self):
        holders = self.holders  # Another thread may end first, and let go of them.
        if holders is not None:
            data = interleave(self.columns, self.column_count, self.sizes, self.take)
            if self.holders is not None:
                self.data = data
                self.holders = None
        return self.data

    def __len__(self):
        return self.sizes.size

    def __getitem__(self, part):
        return self.made()[part]

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef uint8_t[::1] data = self.made()
        PyBuffer_FillInfo(view, self, &data[0], self.sizes.size, 0, flags)


def interleaved(int64_t count, list columns not None, int64_t size, int64_t alignment, take):
    """Return the `count` rows of some columns, or None if they do not have `size` bytes.

    Each column is (bytes, extent). The extent is the bytes of one row, or an array of the rows' bounds. One column is
    not copied if it is writable and lies at a multiple of `alignment`. Otherwise the rows go to `take(size)`.
    """
    cdef const uint8_t[::1] data
    cdef const int64_t[::1] bounds
    cdef int64_t start, end
    cdef Py_ssize_t i
    cdef uint8_t[::1] room = np.zeros(len(columns) * (sizeof(Column) + sizeof(Piece)), np.uint8)
    cdef Column* described = <Column*>&room[0]
    cdef Piece* pieces = <Piece*>(described + len(columns))
    if count < 0 or alignment < 1:
        raise ValueError("a count of rows and an alignment are needed")
    for i, (holder, extent) in enumerate(columns):
        data = holder
        described[i] = Column(&pieces[i], 1, VARYING, NULL, 0)
        if isinstance(extent, int):
            described[i].width = extent
            start = 0
            end = extent * count
        elif len(extent) == count + 1:
            bounds = extent
            described[i].bounds = &bounds[0]
            start = bounds[0]
            end = bounds[count]
        else:
            return None
        if not 0 <= start <= end <= data.shape[0]:
            return None
        pieces[i] = Piece(<uint8_t*>&data[start], end - start)
    rows = measured(described, len(columns), count, size)
    if rows is not None:
        fill(rows, described, len(columns), alignment, [holder for holder, _ in columns], take)
    return rows


@cython.final
cdef class Rows:
    """Decoded rows in one buffer, `data`. Their offsets count through them as if they lay end to end."""

    cdef hold(self, data):
        self.base = bytes_of(data, False).data
        self.data = data

    cdef int64_t offset_of(self, int64_t row) noexcept nogil:
        return self.bounds[row] if self.stride == VARYING else row * self.stride

    cdef int64_t row_at(self, int64_t offset) noexcept nogil:
        # Return the first row that begins at `offset`, or -1.
        cdef int64_t half
        cdef int64_t row = 0
        cdef int64_t left = self.count + 1
        if not 0 <= offset <= self.size:
            return -1
        if self.stride != VARYING:
            return 0 if not offset else -1 if offset % self.stride else offset // self.stride
        # A search of all bounds would miss the cache at most steps. Two guesses from the mean size mostly come near.
        cdef double rows_a_byte = self.count / (self.size + 1.0)
        cdef int64_t guess = min(<int64_t>(offset * rows_a_byte), self.count)
        guess += <int64_t>((offset - self.bounds[guess]) * rows_a_byte)
        if NEAR_ROWS <= guess <= self.count - NEAR_ROWS and (
            self.bounds[guess - NEAR_ROWS] < offset <= self.bounds[guess + NEAR_ROWS]
        ):
            row = guess - NEAR_ROWS + 1
            left = 2 * NEAR_ROWS
        while left > 1:
            half = left >> 1
            row += half & -<int64_t>(self.bounds[row + half - 1] < offset)
            left -= half
        return row if self.bounds[row] == offset else -1

    cdef void prefetch_range(self, int64_t start, int64_t end) noexcept nogil:
        # Shuffled rows are seldom in the cache, and a short one ends before the CPU's own prefetcher has begun.
        end = min(end, start + MOST_PREFETCHED_BYTES) if not self.starts else start
        while start < end:
            prefetch(self.base + start)
            start += CACHE_LINE

    cdef bint copy_range(self, int64_t start, int64_t end, uint8_t* out) noexcept nogil:
        # Copy the rows from one offset to another. Return False if the range does not consist of whole rows.
        cdef int64_t row, size
        cdef int64_t first_row = self.row_at(start)
        cdef int64_t end_row = first_row + 1
        if not (0 <= first_row < self.count and self.offset_of(end_row) == end):
            end_row = self.row_at(end)
        if not 0 <= first_row <= end_row:
            return False
        if not self.starts:
            memcpy(out, self.base + start, end - start)
            return True
        for row in range(first_row, end_row):
            size = self.offset_of(row + 1) - self.offset_of(row)
            memcpy(out, self.base + self.starts[row], size)
            out += size
        return True


def copy_ranges(list groups not None, const int64_t[:, ::1] ranges, uint8_t[::1] out):
    """Copy ranges of rows to their places in `out`. Return False if one does not consist of whole rows.

    Each of `groups` is (rows, first, end), and has those of `ranges`. A range is a start, an end and a place.
    """
    cdef Py_ssize_t number, i
    cdef bint whole = True
    cdef int64_t[:, ::1] table = np.empty((len(groups), 3), np.int64)
    cdef Rows rows
    if ranges.shape[1] != 3:
        raise ValueError("a start, an end and a place for each range")
    for number, (rows, first, end) in enumerate(groups):
        if rows is None or type(rows.data) is DeferredRows or not 0 <= first <= end <= ranges.shape[0]:
            raise ValueError(f"group {number} has no rows or no ranges")
        table[number, 0] = <int64_t><void*>rows
        table[number, 1] = first
        table[number, 2] = end
    with nogil:
        for number in range(table.shape[0]):
            for i in range(table[number, 1], table[number, 2]):
                if i + 1 < table[number, 2]:
                    (<Rows><void*>table[number, 0]).prefetch_range(ranges[i + 1, 0], ranges[i + 1, 1])
                whole &= (
                    0 <= ranges[i, 0] <= ranges[i, 1]
                    and 0 <= ranges[i, 2] <= out.shape[0] - (ranges[i, 1] - ranges[i, 0])
                    and (<Rows><void*>table[number, 0]).copy_range(ranges[i, 0], ranges[i, 1], &out[ranges[i, 2]])
                )
    return whole
