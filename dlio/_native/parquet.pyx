"""Decodes the pages of Parquet's column chunks, without the GIL.

pyarrow copies each value two or three times on its way into a column. Here, plain values stay where they were read or
decompressed until they are copied into rows, and a single column is often not copied at all.
benchmarks/test_parquet.py times both.

Lists are flattened. A value, or a null in the place of one, takes a *slot*, and a row is a run of slots. A null among
strings takes none.
"""

from dlio.errors import CorruptDataError

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memmove, memset

from dlio._native.checksum cimport extend_crc32
from dlio._native.parquet_hybrid cimport Hybrid, all_zeros, has_values, hybrid_of, look_up, unpack
from dlio._native.parquet_pages cimport (
    ABSENT, BYTE_STREAM_SPLIT, DATA_PAGE, DATA_PAGE_V2, DICTIONARY_PAGE, PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY,
    Chunk, Page, next_page,
)
from dlio._native.rows cimport VARYING, Column, Piece, Rows, bytes_of, fill, measured, put_off
from dlio._native.thrift cimport Cursor
from dlio._native.unzstd cimport expand_zstd, free_zstd_context, new_zstd_context

cdef extern from "snappy.h" nogil:
    const uint8_t* snappy_as_stored(const uint8_t* data, int64_t data_bytes, int64_t size)
    bint snappy_expand(const uint8_t* data, int64_t data_bytes, uint8_t* out, int64_t size)

cdef extern from "lz4.h" nogil:
    bint lz4_expand(const uint8_t* data, int64_t data_bytes, uint8_t* out, int64_t size)

cdef enum:
    # Physical types
    BOOLEAN = 0
    BYTE_ARRAY = 6
    FIXED_LEN_BYTE_ARRAY = 7

    # Codecs
    SNAPPY = 1
    ZSTD = 6
    LZ4_RAW = 7

    BLOCK_VALUES = 512  # So many levels or indices are unpacked at a time.
    NARROWED_AT_ONCE = 32
    MOST_LEVELS = 255


cdef struct Leaf:
    # A row of the table of leaves
    int64_t physical_type
    int64_t stored_bytes  # of a value in a plain page, if it is no boolean or string
    int64_t value_bytes  # of a delivered value, which are the first of the stored ones
    int64_t row_bytes  # or VARYING
    int64_t most_repetition, most_definition
    int64_t slot_definition  # the lowest definition level that takes a slot
    uint64_t null  # eight bytes that are repeated to fill a null


cdef struct Span:
    uint8_t* at
    int64_t size


@cython.final
cdef class Arena:
    """Memory that is handed out from front to back. It is taken at its first use, which may never come."""

    cdef object take, array
    cdef int64_t size, used
    cdef uint8_t* start

    cdef int open(self) except -1 with gil:
        self.array = self.take(self.size + 1)
        cdef Piece room = bytes_of(self.array, True)
        if room.size <= self.size:
            raise ValueError("the buffer is shorter than was asked for")
        self.start = room.data

    cdef uint8_t* reserve(self, int64_t size) except NULL nogil:
        if not self.start:
            self.open()
        if not 0 <= size <= self.size - self.used:
            with gil:
                raise MemoryError("the pages need more room than their headers say")
        self.used += size
        return self.start + self.used - size

    cdef list holders(self):
        return [self.array[:self.used]] if self.used else []


cdef inline int64_t whole_words(int64_t size) noexcept nogil:
    return (size + 7) & -8


cdef inline int bits_for(int64_t most) noexcept nogil:
    cdef int bits = 0
    while most >> bits:
        bits += 1
    return bits


cdef inline bint has_bounds(const Leaf* leaf) noexcept nogil:
    return leaf.most_repetition or leaf.physical_type == BYTE_ARRAY


cdef bint is_understood(const Page* page, const Leaf* leaf) noexcept nogil:
    if page.kind == DICTIONARY_PAGE:
        return page.encoding in (PLAIN, PLAIN_DICTIONARY) and leaf.physical_type != BOOLEAN
    if (leaf.most_repetition and page.repetition_encoding != RLE) or (
        leaf.most_definition and page.definition_encoding != RLE
    ):
        return False
    if leaf.physical_type == BOOLEAN:
        return page.encoding in (PLAIN, RLE)
    if page.encoding == BYTE_STREAM_SPLIT:
        return leaf.physical_type != BYTE_ARRAY
    return page.encoding in (PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY)


cdef inline void narrow_by(uint8_t* data, int64_t count, int64_t stored, int64_t width) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        memmove(data + i * width, data + i * stored, width)


cdef inline void narrow_words(uint8_t* data, int64_t count, int64_t width) noexcept nogil:
    # Blocks pass through arrays of their own, which nothing overlaps, so that the compiler uses vector instructions.
    cdef uint32_t[NARROWED_AT_ONCE] words
    cdef uint16_t[NARROWED_AT_ONCE] halves
    cdef uint8_t[NARROWED_AT_ONCE] quarters
    cdef int64_t i
    cdef int64_t done = 0
    while count - done >= NARROWED_AT_ONCE:
        memcpy(words, data + 4 * done, sizeof(words))
        for i in range(NARROWED_AT_ONCE):
            halves[i] = <uint16_t>words[i]
            quarters[i] = <uint8_t>words[i]
        memcpy(data + width * done, <void*>halves if width == 2 else <void*>quarters, width * NARROWED_AT_ONCE)
        done += NARROWED_AT_ONCE
    for i in range(done, count):
        memmove(data + i * width, data + 4 * i, width)


cdef void narrow(uint8_t* data, int64_t count, const Leaf* leaf) noexcept nogil:
    # Parquet stores integers of 8 and 16 bits in 32. Here and below, a constant width makes a copy one instruction.
    if leaf.value_bytes == leaf.stored_bytes:
        return
    if leaf.stored_bytes == 4 and leaf.value_bytes == 1:
        narrow_words(data, count, 1)
    elif leaf.stored_bytes == 4 and leaf.value_bytes == 2:
        narrow_words(data, count, 2)
    else:
        narrow_by(data, count, leaf.stored_bytes, leaf.value_bytes)


cdef inline void insert_nulls_by(
    uint8_t* data, const uint8_t* valid, int64_t slots, int64_t present, uint64_t null, int64_t width
) noexcept nogil:
    # Nulls fall at random, so a mask chooses them: a branch would be mispredicted.
    cdef uint64_t mask
    cdef uint64_t value
    while slots > present:
        slots -= 1
        present -= valid[slots]
        mask = -<uint64_t>valid[slots]
        value = 0
        memcpy(&value, data + present * width, width)
        value = value & mask | null & ~mask
        memcpy(data + slots * width, &value, width)


cdef void insert_nulls(
    uint8_t* data, const uint8_t* valid, int64_t slots, int64_t present, const Leaf* leaf
) noexcept nogil:
    # Move the `present` values at the front of `data` to the slots that are `valid`, and fill the others.
    cdef int64_t width = leaf.value_bytes
    if width == 4:
        insert_nulls_by(data, valid, slots, present, leaf.null, 4)
    elif width == 8:
        insert_nulls_by(data, valid, slots, present, leaf.null, 8)
    elif width < 8:
        insert_nulls_by(data, valid, slots, present, leaf.null, width)
    else:
        while slots > present:
            slots -= 1
            if valid[slots]:
                present -= 1
                memcpy(data + slots * width, data + present * width, width)
            else:
                memset(data + slots * width, 0, width)


cdef void join_streams(const uint8_t* data, int64_t count, uint8_t* out, int64_t width) noexcept nogil:
    # Undo BYTE_STREAM_SPLIT, which stores the first bytes of all values, then the second ones, and so on.
    cdef int64_t i, byte
    cdef uint32_t word
    if width % 4:
        for byte in range(width):
            for i in range(count):
                out[i * width + byte] = data[byte * count + i]
        return
    for byte in range(0, width, 4):
        for i in range(count):
            word = data[i] | data[count + i] << 8 | data[2 * count + i] << 16 | <uint32_t>data[3 * count + i] << 24
            memcpy(out + i * width + byte, &word, 4)
        data += 4 * count


cdef bint find_strings(Span data, int64_t count, Piece* out) noexcept nogil:
    cdef int64_t i
    cdef uint32_t size
    for i in range(count):
        if data.size < 4:
            return False
        memcpy(&size, data.at, 4)
        if size > data.size - 4:
            return False
        out[i] = Piece(data.at + 4, size)
        data = Span(data.at + 4 + size, data.size - 4 - size)
    return True


@cython.final
cdef class Pages:
    """The pages of some row groups, in a buffer that decoding may change.

    `leaves` has a `Leaf` for each column, `chunks` a `Chunk` for each group and column, and `first_rows` the first row
    of each group, followed by the end of the last. All are buffers of int64. Making it reads the headers.
    Damage raises `CorruptDataError`, whose piece is the number of the group.
    """

    cdef readonly bint understood  # whether every page has encodings that `rows` decodes
    cdef readonly int64_t claimed_bytes  # a lower bound on the memory that the headers ask for

    cdef object buffer, expand
    cdef tuple table_owners
    cdef Piece raw
    cdef const Leaf* leaves
    cdef const Chunk* chunks
    cdef const int64_t* first_rows
    cdef Py_ssize_t leaf_count, group_count
    cdef int64_t* most_pieces  # of each column
    cdef int64_t row_count, most_page_values
    cdef bint verify
    cdef void* zstd_context
    cdef Arena expanded  # for decompressed pages
    cdef Arena decoded  # for values that are not plain, or have nulls among them
    cdef Arena tables  # for pieces and bounds

    # Where the decoder is
    cdef const Leaf* leaf
    cdef const Chunk* chunk
    cdef Py_ssize_t group
    cdef int64_t page_offset  # in the file
    cdef Column* column
    cdef int64_t* bounds  # the slot at which each row begins, until the column is finished
    cdef int64_t row, end_row, slot
    cdef const uint8_t* entries  # of the chunk's dictionary: values, or the pieces of strings
    cdef int64_t entry_count

    # What the levels of the current page say
    cdef uint8_t* valid  # for each slot, if some are null
    cdef int64_t slots, present

    def __cinit__(self, raw, leaves, chunks, first_rows):
        cdef Py_ssize_t number
        self.buffer = raw
        self.raw = bytes_of(raw, True)
        self.table_owners = (leaves, chunks, first_rows)
        self.take_tables(bytes_of(leaves, False), bytes_of(chunks, False), bytes_of(first_rows, False))
        self.most_pieces = <int64_t*>calloc(self.leaf_count, sizeof(int64_t))
        if not self.most_pieces:
            raise MemoryError
        self.expanded = Arena()
        self.decoded = Arena()
        self.tables = Arena()
        self.understood = True
        with nogil:
            for number in range(self.leaf_count):
                self.survey_column(number)
        self.tables.size += whole_words(self.most_page_values) + self.leaf_count * sizeof(Column)

    def __dealloc__(self):
        free_zstd_context(self.zstd_context)
        free(self.most_pieces)

    cdef inline int64_t rows_in(self, Py_ssize_t group) noexcept nogil:
        return self.first_rows[group + 1] - self.first_rows[group]

    cdef take_tables(self, Piece leaves, Piece chunks, Piece first_rows):
        cdef Py_ssize_t group, number
        cdef const Leaf* leaf
        cdef const Chunk* chunk
        self.leaves = <const Leaf*>leaves.data
        self.chunks = <const Chunk*>chunks.data
        self.first_rows = <const int64_t*>first_rows.data
        self.leaf_count = leaves.size // sizeof(Leaf)
        self.group_count = first_rows.size // sizeof(int64_t) - 1
        if self.group_count < 0 or chunks.size != self.group_count * self.leaf_count * <int64_t>sizeof(Chunk):
            raise ValueError("a chunk for each group and leaf")
        for number in range(self.leaf_count):
            leaf = &self.leaves[number]
            if not (
                0 <= leaf.physical_type <= FIXED_LEN_BYTE_ARRAY and 0 < leaf.value_bytes <= leaf.stored_bytes < 1 << 30
                and (leaf.stored_bytes == 1 or leaf.physical_type not in (BOOLEAN, BYTE_ARRAY))
                and 0 <= leaf.most_repetition <= MOST_LEVELS
                and 0 <= leaf.slot_definition <= leaf.most_definition <= MOST_LEVELS
                and VARYING <= leaf.row_bytes < 1LL << 31
                and (leaf.slot_definition == leaf.most_definition or leaf.physical_type != BYTE_ARRAY)
                and (has_bounds(leaf) or not leaf.slot_definition)
            ):
                raise ValueError(f"leaf {number} is not one that the kernel decodes")
        for group in range(self.group_count):
            if not 0 <= self.rows_in(group) < 1LL << 31:
                raise ValueError(f"group {group} has too many rows")
            self.row_count += self.rows_in(group)
            for number in range(self.leaf_count):
                chunk = &self.chunks[group * self.leaf_count + number]
                if not (0 <= chunk.at <= self.raw.size and 0 <= chunk.size <= self.raw.size - chunk.at):
                    raise ValueError(f"a chunk of group {group} is not in the buffer")

    cdef int fail(self, const char* reason) except -1 with gil:
        raise CorruptDataError(self.page_offset, reason.decode(), self.group)

    cdef Cursor enter_chunk(self, Py_ssize_t group, Py_ssize_t number) noexcept nogil:
        self.group = group
        self.chunk = &self.chunks[group * self.leaf_count + number]
        self.page_offset = self.chunk.offset
        return Cursor(self.raw.data + self.chunk.at, self.raw.data + self.chunk.at + self.chunk.size, False)

    cdef int read_header(self, Cursor* cursor, Page* page) except -1 nogil:
        self.page_offset = self.chunk.offset + (cursor.at - self.raw.data - self.chunk.at)
        if cursor.at == cursor.end:
            self.fail("a column chunk ends there, before its last value")
        if not next_page(cursor, page, self.chunk.codec != 0):
            self.fail("the header of the page there is unsound")

    # The first pass reads only headers, and finds how much memory the second needs.

    cdef int survey_column(self, Py_ssize_t number) except -1 nogil:
        cdef Py_ssize_t group
        cdef Cursor cursor
        cdef Page page
        cdef int64_t values
        self.leaf = &self.leaves[number]
        for group in range(self.group_count if self.leaf.row_bytes else 0):
            cursor = self.enter_chunk(group, number)
            values = 0
            while values < self.chunk.values:
                self.read_header(&cursor, &page)
                if page.kind in (DATA_PAGE, DATA_PAGE_V2, DICTIONARY_PAGE):
                    self.survey_page(&page, number)
                    values += page.values if page.kind != DICTIONARY_PAGE else 0
        self.tables.size += self.most_pieces[number] * sizeof(Piece) + has_bounds(self.leaf) * (self.row_count + 1) * 8

    cdef int survey_page(self, const Page* page, Py_ssize_t number) except -1 nogil:
        cdef const Leaf* leaf = self.leaf
        cdef bint strings = leaf.physical_type == BYTE_ARRAY
        self.understood &= is_understood(page, leaf)
        self.claimed_bytes += max(page.expanded_size, page.values)
        if page.is_compressed:
            self.expanded.size += whole_words(page.expanded_size)
        if page.kind == DICTIONARY_PAGE:
            self.tables.size += strings * page.values * sizeof(Piece)
            return 0
        self.most_pieces[number] += page.values if strings else 1
        if leaf.most_definition or leaf.most_repetition:
            self.most_page_values = max(self.most_page_values, page.values)
        if not strings:
            self.decoded.size += page.values * leaf.value_bytes
        if self.decoded.size > 1LL << 61:
            self.fail("the page there claims more values than any memory holds")

    # The second pass

    def rows(self, int64_t size, int64_t alignment, take, expand, *, bint verify, take_later=None):
        """Decode the pages. Return their rows, or None if those do not have `size` bytes.

        The rows lie in the pages' own buffer or in one from `take`, at a multiple of `alignment`.
        `expand(codec, data, out)` fills `out` for a codec that is not decoded here, and returns whether it could. Call
        this only once.

        With `take_later`, the rows of several columns may be made only when they are looked at, in a buffer from that.
        """
        cdef Py_ssize_t number
        cdef Py_ssize_t count = self.leaf_count
        if not self.understood or self.expand or alignment < 1:
            raise ValueError("these pages cannot be decoded here")
        self.expand = expand
        self.verify = verify
        self.tables.take = take
        self.expanded.take = take
        self.decoded.take = take
        cdef Column* columns = <Column*>self.tables.reserve(count * sizeof(Column))
        self.valid = self.tables.reserve(whole_words(self.most_page_values))
        with nogil:
            for number in range(count):
                self.decode_column(number, &columns[number])
        holders = [self.buffer, *self.expanded.holders(), *self.decoded.holders()]
        cdef Rows rows = measured(columns, count, self.row_count, size)
        if rows is None:
            return None
        if not (take_later and count > 1 and put_off(rows, columns, count, holders, self.tables.array, take_later)):
            fill(rows, columns, count, alignment, holders, take)
        return rows

    cdef int decode_column(self, Py_ssize_t number, Column* column) except -1 nogil:
        cdef Py_ssize_t group
        self.leaf = &self.leaves[number]
        self.column = column
        column[0] = Column(NULL, 0, self.leaf.row_bytes, NULL, self.leaf.null)
        if not self.leaf.row_bytes:
            return 0
        column.pieces = <Piece*>self.tables.reserve(self.most_pieces[number] * sizeof(Piece))
        self.bounds = <int64_t*>self.tables.reserve((self.row_count + 1) * 8) if has_bounds(self.leaf) else NULL
        self.row = 0
        self.slot = 0
        for group in range(self.group_count):
            self.decode_chunk(group, number)
        if self.bounds:
            self.bounds[self.row_count] = self.slot
            self.count_bounds_in_bytes()
            column.bounds = self.bounds

    cdef void count_bounds_in_bytes(self) noexcept nogil:
        cdef int64_t row
        cdef int64_t slot = 0
        cdef int64_t total = 0
        cdef int64_t* bounds = self.bounds
        cdef const Piece* pieces = self.column.pieces
        if self.leaf.physical_type != BYTE_ARRAY:
            for row in range(self.row_count + 1):
                bounds[row] *= self.leaf.value_bytes
            return
        for row in range(self.row_count + 1):
            while slot < bounds[row]:
                total += pieces[slot].size
                slot += 1
            bounds[row] = total

    cdef int decode_chunk(self, Py_ssize_t group, Py_ssize_t number) except -1 nogil:
        cdef Page page
        cdef Cursor cursor = self.enter_chunk(group, number)
        cdef int64_t values = 0
        self.end_row = self.row + self.rows_in(group)
        self.entries = NULL
        self.entry_count = 0
        while values < self.chunk.values:
            self.read_header(&cursor, &page)
            if self.verify and page.crc != ABSENT and extend_crc32(0, page.data, page.size) != page.crc:
                self.fail("the page there does not match its CRC")
            if page.kind == DICTIONARY_PAGE:
                self.read_dictionary(&page)
            elif page.kind in (DATA_PAGE, DATA_PAGE_V2):
                self.decode_page(&page)
                values += page.values
        if self.row != self.end_row:
            self.fail("a column has fewer rows than the footer says")

    cdef bint expand_by_library(self, Span data, Span out) except -1 with gil:
        source = self.buffer[data.at - self.raw.data:][:data.size]
        return self.expand(self.chunk.codec, source, self.expanded.array[out.at - self.expanded.start:][:out.size])

    cdef bint expand_into(self, Span data, Span out) except -1 nogil:
        if self.chunk.codec == SNAPPY:
            return snappy_expand(data.at, data.size, out.at, out.size)
        if self.chunk.codec == LZ4_RAW:
            return lz4_expand(data.at, data.size, out.at, out.size)
        if self.chunk.codec == ZSTD:
            self.zstd_context = self.zstd_context or new_zstd_context()
            if self.zstd_context:
                return expand_zstd(self.zstd_context, data.at, data.size, out.at, out.size)
        return self.expand_by_library(data, out)

    cdef int decompress(self, const Page* page, Span* out) except -1 nogil:
        # Give the bytes of a page that follow the levels of version 2.
        cdef int64_t levels = page.repetition_bytes + page.definition_bytes
        cdef Span data = Span(page.data + levels, page.size - levels)
        out[0] = Span(data.at, page.expanded_size - levels)
        if not page.is_compressed or not out.size:
            return 0
        out.at = <uint8_t*>snappy_as_stored(data.at, data.size, out.size) if self.chunk.codec == SNAPPY else NULL
        if out.at:
            return 0
        out.at = self.expanded.reserve(whole_words(out.size))
        if not self.expand_into(data, out[0]):
            self.fail("the page there does not decompress")

    cdef int read_dictionary(self, const Page* page) except -1 nogil:
        cdef Span data
        cdef bint whole
        if self.entries:
            self.fail("a column chunk has a second dictionary there")
        self.decompress(page, &data)
        self.entry_count = page.values
        if self.leaf.physical_type == BYTE_ARRAY:
            self.entries = self.tables.reserve(page.values * sizeof(Piece))
            whole = find_strings(data, page.values, <Piece*>self.entries)
        else:
            self.entries = data.at
            whole = page.values * self.leaf.stored_bytes <= data.size
            narrow(data.at, page.values if whole else 0, self.leaf)
        if not whole:
            self.fail("the dictionary there is shorter than its values")

    cdef int take_prefixed(self, Span* data, int bits, Hybrid* runs) except -1 nogil:
        # Take runs that begin with their size from the front of `data`.
        cdef uint32_t size = 0
        if data.size >= 4:
            memcpy(&size, data.at, 4)
        if size > data.size - 4:
            self.fail("the page there is shorter than its levels")
        runs[0] = hybrid_of(data.at + 4, size, bits)
        data[0] = Span(data.at + 4 + size, data.size - 4 - size)

    cdef int decode_page(self, const Page* page) except -1 nogil:
        cdef Span data
        cdef Hybrid repetition = all_zeros(page.values)
        cdef Hybrid definition = repetition
        cdef int repetition_bits = bits_for(self.leaf.most_repetition)
        cdef int definition_bits = bits_for(self.leaf.most_definition)
        self.decompress(page, &data)
        if repetition_bits and page.kind == DATA_PAGE:
            self.take_prefixed(&data, repetition_bits, &repetition)
        elif repetition_bits:
            repetition = hybrid_of(page.data, page.repetition_bytes, repetition_bits)
        if definition_bits and page.kind == DATA_PAGE:
            self.take_prefixed(&data, definition_bits, &definition)
        elif definition_bits:
            definition = hybrid_of(page.data + page.repetition_bytes, page.definition_bytes, definition_bits)
        self.read_levels(&repetition, &definition, page.values)
        if self.leaf.physical_type == BYTE_ARRAY:
            self.decode_strings(page.encoding, data)
        elif self.slots:
            self.decode_values(page.encoding, data)
        self.slot += self.slots

    cdef int read_levels(self, Hybrid* repetition, Hybrid* definition, int64_t values) except -1 nogil:
        # Count the page's slots and values, and note its nulls and the beginnings of its rows.
        cdef int64_t count
        cdef int64_t left = values
        self.slots = 0
        self.present = 0
        while left:
            if not (has_values(repetition) and has_values(definition)):
                self.fail("the page there has fewer levels than values")
            if self.row == self.end_row - self.rows_in(self.group):
                self.check_first_level(repetition[0])
            count = min(left, repetition.left, definition.left)
            if repetition.packed or definition.packed:
                count = min(count, <int64_t>BLOCK_VALUES)
                self.add_mixed_levels(repetition, definition, count)
            else:
                self.add_equal_levels(repetition.value, definition.value, count, count == values)
                repetition.left -= count
                definition.left -= count
            left -= count

    cdef int check_first_level(self, Hybrid repetition) except -1 nogil:
        cdef uint32_t level
        unpack(&repetition, &level, 1)
        if level:
            self.fail("the page there begins a column chunk in the middle of a row")

    cdef int add_equal_levels(
        self, uint32_t repetition, uint32_t definition, int64_t count, bint whole_page
    ) except -1 nogil:
        cdef int64_t i
        cdef const Leaf* leaf = self.leaf
        cdef int64_t first_slot = self.slot + self.slots
        cdef int64_t takes_slot = definition >= leaf.slot_definition
        cdef bint is_present = definition == leaf.most_definition
        if repetition > leaf.most_repetition or definition > leaf.most_definition:
            self.fail("the page there has a level beyond those of its column")
        if not repetition:
            if count > self.end_row - self.row:
                self.fail("a column has more rows than the footer says")
            for i in range(count if self.bounds else 0):
                self.bounds[self.row + i] = first_slot + i * takes_slot
            self.row += count
        if leaf.slot_definition < leaf.most_definition and takes_slot and not (whole_page and is_present):
            memset(self.valid + self.slots, is_present, count)
        self.slots += count * takes_slot
        self.present += count * is_present

    cdef int add_mixed_levels(self, Hybrid* repetition, Hybrid* definition, int64_t count) except -1 nogil:
        cdef uint32_t[BLOCK_VALUES] repetitions, definitions
        cdef int64_t i
        # Stores through `valid` might change any field, for all that the compiler knows, so these are copies.
        cdef Leaf leaf = self.leaf[0]
        cdef uint8_t* valid = self.valid
        cdef int64_t slots = self.slots
        cdef int64_t present = self.present
        cdef uint32_t highest = 0
        unpack(definition, definitions, count)
        if not self.bounds:
            repetition.left -= count
            self.row += count
            for i in range(count):
                highest = max(highest, definitions[i])
                valid[slots + i] = definitions[i] == leaf.most_definition
                present += definitions[i] == leaf.most_definition
            slots += count
        else:
            unpack(repetition, repetitions, count)
            for i in range(count):
                if not repetitions[i]:
                    if self.row == self.end_row:
                        self.fail("a column has more rows than the footer says")
                    self.bounds[self.row] = self.slot + slots
                    self.row += 1
                highest = max(highest, definitions[i])
                valid[slots] = definitions[i] == leaf.most_definition
                present += definitions[i] == leaf.most_definition
                slots += definitions[i] >= leaf.slot_definition
        if highest > leaf.most_definition:
            self.fail("the page there has a level beyond those of its column")
        if self.row > self.end_row:
            self.fail("a column has more rows than the footer says")
        self.slots = slots
        self.present = present

    cdef int decode_indices(self, Span data, uint8_t* out, int64_t width) except -1 nogil:
        cdef uint32_t[BLOCK_VALUES] indices
        cdef int64_t count
        cdef int64_t left = self.present
        if not data.size or data.at[0] > 32:
            self.fail("the page there has no valid width for its indices")
        cdef Hybrid runs = hybrid_of(data.at + 1, data.size - 1, data.at[0])
        while left:
            if not has_values(&runs):
                self.fail("the page there is shorter than its values")
            count = min(left, runs.left, <int64_t>BLOCK_VALUES)
            unpack(&runs, indices, count)
            if not look_up(self.entries, self.entry_count, indices, count, out, width):
                self.fail("the page there has an index beyond its dictionary")
            out += count * width
            left -= count

    cdef int decode_booleans(self, int64_t encoding, Span data, uint8_t* out) except -1 nogil:
        cdef uint32_t[BLOCK_VALUES] bits
        cdef int64_t i, count
        cdef int64_t left = self.present
        cdef Hybrid runs = hybrid_of(data.at + data.size, 0, 1)
        if encoding == RLE:
            self.take_prefixed(&data, 1, &runs)
        else:
            runs.packed = data.at
            runs.left = 8 * data.size
        while left:
            if not has_values(&runs):
                self.fail("the page there is shorter than its values")
            count = min(left, runs.left, <int64_t>BLOCK_VALUES)
            unpack(&runs, bits, count)
            for i in range(count):
                out[i] = bits[i] != 0
            out += count
            left -= count

    cdef int decode_strings(self, int64_t encoding, Span data) except -1 nogil:
        cdef Piece* pieces = self.column.pieces + self.column.piece_count
        self.column.piece_count += self.present
        if encoding != PLAIN and self.present:
            self.decode_indices(data, <uint8_t*>pieces, sizeof(Piece))
        elif not find_strings(data, self.present, pieces):
            self.fail("the page there is shorter than its values")

    cdef int decode_values(self, int64_t encoding, Span data) except -1 nogil:
        cdef const Leaf* leaf = self.leaf
        cdef int64_t present = self.present
        cdef bint booleans = leaf.physical_type == BOOLEAN
        cdef Piece piece = Piece(data.at, self.slots * leaf.value_bytes)
        if not booleans and encoding in (PLAIN, BYTE_STREAM_SPLIT):
            if present * leaf.stored_bytes > data.size:
                self.fail("the page there is shorter than its values")
            if encoding == BYTE_STREAM_SPLIT and present * leaf.stored_bytes != data.size:
                self.fail("the page there is longer than its values")
        if booleans or encoding != PLAIN or present < self.slots:
            piece.data = self.decoded.reserve(piece.size)
        if not present:
            pass
        elif booleans:
            self.decode_booleans(encoding, data, piece.data)
        elif encoding == PLAIN:
            narrow(data.at, present, leaf)
            if piece.data != data.at:
                memcpy(piece.data, data.at, present * leaf.value_bytes)
        elif encoding == BYTE_STREAM_SPLIT:
            join_streams(data.at, present, piece.data, leaf.value_bytes)
        else:
            self.decode_indices(data, piece.data, leaf.value_bytes)
        insert_nulls(piece.data, self.valid, self.slots, present, leaf)
        self.add_piece(piece)

    cdef void add_piece(self, Piece piece) noexcept nogil:
        cdef Piece* following = self.column.pieces + self.column.piece_count
        if self.column.piece_count and (following - 1).data + (following - 1).size == piece.data:
            (following - 1).size += piece.size
        else:
            following[0] = piece
            self.column.piece_count += 1
