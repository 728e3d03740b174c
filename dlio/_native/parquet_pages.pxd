"""Reads the header of a Parquet page."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from dlio._native.thrift cimport FALSE, I32, STRUCT, Cursor, integer, next_field, skip


cdef enum:
    DATA_PAGE = 0
    DICTIONARY_PAGE = 2
    DATA_PAGE_V2 = 3

    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE = 3
    RLE_DICTIONARY = 8
    BYTE_STREAM_SPLIT = 9

    HEADER_FIELDS = 8
    ABSENT = -1


cdef struct Chunk:
    # A row of the table of chunks
    int64_t at  # in the buffer
    int64_t size, codec, values
    int64_t offset  # in the file


cdef struct Page:
    int64_t kind, encoding
    int64_t values  # with the nulls, and the lists that are empty
    int64_t crc  # or ABSENT
    uint8_t* data
    int64_t size, expanded_size
    # A page of version 1 states the encodings of its levels. One of version 2 states their sizes, and does not
    # compress them.
    int64_t repetition_encoding, definition_encoding
    int64_t repetition_bytes, definition_bytes
    bint is_compressed


cdef inline void read_fields(Cursor* cursor, int64_t* fields, int64_t* inner) noexcept nogil:
    # Store a struct's 32-bit integers and its false flags by Thrift field number, and those of its members in `inner`.
    cdef int64_t number = 0
    cdef int kind = next_field(cursor, &number)
    while kind:
        if kind == I32 and number < HEADER_FIELDS:
            fields[number] = integer(cursor) & 0xFFFFFFFFLL
        elif kind == FALSE and number < HEADER_FIELDS:
            fields[number] = 0
        elif kind == STRUCT and inner and number in (5, 7, 8):
            read_fields(cursor, inner, NULL)
        else:
            skip(cursor, kind, 0)
        kind = next_field(cursor, &number)


cdef inline bint next_page(Cursor* cursor, Page* page, bint has_codec) noexcept nogil:
    # Step over a page. Return False if its header is unsound, or places anything beyond the cursor's end.
    cdef int64_t[HEADER_FIELDS] outer, inner
    memset(outer, ABSENT, sizeof(outer))
    memset(inner, ABSENT, sizeof(inner))
    read_fields(cursor, outer, inner)
    cdef bint second = outer[1] == DATA_PAGE_V2
    page.kind = outer[1]
    page.expanded_size = outer[2]
    page.size = outer[3]
    page.crc = outer[4]
    page.data = <uint8_t*>cursor.at
    page.values = inner[1]
    page.encoding = inner[4] if second else inner[2]
    page.definition_encoding = RLE if second else inner[3]
    page.repetition_encoding = RLE if second else inner[4]
    page.definition_bytes = inner[5] if second else 0
    page.repetition_bytes = inner[6] if second else 0
    page.is_compressed = has_codec and not (second and inner[7] == 0)
    if not page.is_compressed:
        page.expanded_size = page.size
    if cursor.broken or page.kind == ABSENT or not 0 <= page.size <= cursor.end - cursor.at:
        return False
    cursor.at += page.size
    if page.kind not in (DATA_PAGE, DATA_PAGE_V2, DICTIONARY_PAGE):
        return True
    return (
        0 <= page.values < 1LL << 31 and page.expanded_size < 1LL << 31
        and min(page.definition_bytes, page.repetition_bytes) >= 0
        and page.definition_bytes + page.repetition_bytes <= min(page.size, page.expanded_size)
    )
