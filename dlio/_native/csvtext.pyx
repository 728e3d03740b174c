"""Finds CSV rows, and parses them into float64."""

import numpy as np

from dlio.errors import CorruptDataError

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr, memcmp

from dlio._native.decoding cimport Decoding, PieceDecoder
from dlio._native.tables cimport AT, LENGTH, OFFSET

cdef extern from "numbers.h" nogil:
    bint number_prepare()
    const uint8_t* number_quickly(const uint8_t* start, const uint8_t* end, double* out)
    bint number_bytes_only(const uint8_t* start, size_t length)
    bint number_slowly(const uint8_t* start, const uint8_t* end, double* out)

cdef extern from "fields.h" nogil:
    ctypedef bint (*fields_fallback)(const uint8_t* start, const uint8_t* end, double* out) noexcept
    int fields_prepare()
    Py_ssize_t fields_parse(
        int level, const uint8_t** cursor, const uint8_t* end, const uint8_t* readable, double* out, Py_ssize_t most,
        fields_fallback fallback,
    )

cdef enum:
    SHORTEST_RUN = 4  # a run of fewer fields is parsed faster one by one than with SIMD
    RETRY_AFTER = 32  # how many fields to parse one by one after a SIMD run came up short

# What may be wrong with a row. `Parser.decode` fills in the details.
cdef const char* NOT_A_NUMBER = (
    "{field!r} is in a column of numbers, where a missing one is empty or NA, and thousands are not set apart"
)
cdef const char* TOO_FEW = "the row there has fewer than the {columns} fields of the table"
cdef const char* TOO_MANY = "the row there has more than the {columns} fields of the table"

if not number_prepare():
    raise MemoryError
cdef int best = fields_prepare()

# The instruction sets: 0 is portable code, 1 is AVX2 or NEON, and 2 is AVX-512.
BEST_LEVEL = best


cdef inline bint is_blank(uint8_t byte) noexcept nogil:
    # 26 is the end-of-file mark of DOS.
    return byte == b"," or byte == b" " or byte == b"\t" or byte == b"\r" or byte == b"\n" or byte == 26


cdef class RowFinder:
    """Finds where rows start in text that arrives in blocks.

    A newline inside quotes does not end a row. A line of only blanks and commas is not a row, and `empty_rows` counts
    such lines that have a comma.
    """

    cdef bint in_row, has_comma
    cdef readonly bint in_quotes
    cdef readonly int64_t empty_rows
    cdef uint8_t before  # the last byte of the previous block
    cdef int64_t line_at  # the offset of the current line while it is still blank, or -1
    cdef int64_t closed_at  # the offset of the last closing quote

    def __init__(self):
        self.closed_at = -2
        self.line_at = -1

    def find(self, const uint8_t[::1] block, int64_t offset):
        """Return the offsets of the rows that start in `block`, which lies at `offset`."""
        result = np.empty(block.shape[0] // 2 + 1, np.int64)
        if not block.shape[0]:
            return result[:0]
        cdef int64_t[::1] starts = result
        cdef Py_ssize_t found = 0
        cdef const uint8_t* base = &block[0]
        cdef const uint8_t* at = base
        cdef const uint8_t* end = base + block.shape[0]
        cdef const uint8_t* quote = NULL
        cdef const uint8_t* newline = NULL
        cdef uint8_t before
        with nogil:
            while at < end:
                if not self.in_row:
                    if at[0] == b"\n":
                        self.empty_rows += self.has_comma
                        self.line_at = -1
                        self.has_comma = False
                    elif self.line_at < 0:
                        self.line_at = offset + (at - base)
                    if is_blank(at[0]):
                        self.has_comma |= at[0] == b","
                        at += 1
                        continue
                    starts[found] = self.line_at
                    found += 1
                    self.closed_at = self.line_at - 1  # makes a quote at the row's start open a field
                    self.in_row = True
                    self.line_at = -1
                    self.has_comma = False
                if quote < at:
                    quote = find(at, end, b'"')
                if newline < at:
                    newline = find(at, end, b"\n")
                if not self.in_quotes and newline < quote:
                    at = newline + 1
                    self.in_row = False
                    continue
                if quote == end:
                    break
                # A quote opens a quoted field at the field's start, or right after a closing quote, as in "". Anywhere
                # else it is plain text.
                before = last(quote) if quote > base else self.before
                if self.in_quotes:
                    self.in_quotes = False
                    self.closed_at = offset + (quote - base)
                else:
                    self.in_quotes = before == b"," or self.closed_at == offset + (quote - base) - 1
                at = quote + 1
            self.before = last(end)
        return result[:found].copy()


cdef inline uint8_t last(const uint8_t* end) noexcept nogil:
    return (end - 1)[0]


cdef inline const uint8_t* find(const uint8_t* start, const uint8_t* end, int byte) noexcept nogil:
    cdef const void* found = memchr(start, byte, end - start)
    return <const uint8_t*>found if found else end


cdef const uint8_t* field_end(const uint8_t* at, const uint8_t* end) noexcept nogil:
    while at < end and at[0] == b'"':
        at = find(at + 1, end, b'"')
        at += at < end
    return find(at, end, b",")


cdef bint means_missing(const uint8_t* start, Py_ssize_t length) noexcept nogil:
    cdef const uint8_t* word = b"|NA|N/A|n/a|#N/A|#NA|<NA>|NULL|null|None|?|"
    cdef const uint8_t* end = word + 43
    cdef const uint8_t* bar
    while True:
        bar = find(word, end, b"|")
        if bar - word == length and not memcmp(word, start, length):
            return True
        word = bar + 1
        if word >= end:
            return False


cdef bint field_value(const uint8_t* start, const uint8_t* end, double* out) noexcept nogil:
    if end - start >= 2 and start[0] == b'"' and last(end) == b'"':
        start += 1
        end -= 1
    while start < end and (start[0] == b" " or start[0] == b"\t"):
        start += 1
    while start < end and (last(end) == b" " or last(end) == b"\t"):
        end -= 1
    if number_quickly(start, end, out) == end or number_slowly(start, end, out):
        return True
    out[0] = NAN
    return means_missing(start, end - start)


def is_number(bytes field):
    """Whether a field is a number or a missing value."""
    cdef const uint8_t* start = field
    cdef double value
    return field_value(start, start + len(field), &value)


def has_only_numbers(const uint8_t[::1] text):
    """Whether every byte is one that plain numbers, commas and line ends are written with."""
    cdef bint found
    with nogil:
        found = number_bytes_only(&text[0], text.shape[0])
    return found


cdef const uint8_t* row_end(const uint8_t* start, const uint8_t* end) noexcept nogil:
    # Return the end of a row's text. Its piece also holds its newline, and any blank lines after that.
    cdef const uint8_t* at = end
    while at > start and is_blank(last(at)):
        at -= 1
        if at[0] == b"\n" or at[0] == b"\r":
            end = at
    return end


def row_lengths(const uint8_t[::1] text, const int64_t[:, ::1] pieces):
    """Return the length of each piece without its line ends."""
    result = np.empty(pieces.shape[0], np.int64)
    cdef int64_t[::1] out = result
    cdef const uint8_t* start
    cdef Py_ssize_t i
    check_pieces(pieces, text.shape[0])
    with nogil:
        for i in range(pieces.shape[0]):
            start = &text[pieces[i, AT]]
            out[i] = row_end(start, start + pieces[i, LENGTH]) - start
    return result


def field_places(const uint8_t[::1] text, const int64_t[:, ::1] pieces, Py_ssize_t column):
    """Return where in each piece a column's field begins, and its length with any quotes, or -1 if it has none."""
    result = np.full((pieces.shape[0], 2), -1, np.int64)
    cdef int64_t[:, ::1] places = result
    cdef const uint8_t* start
    cdef const uint8_t* at
    cdef const uint8_t* end
    cdef Py_ssize_t i, passed
    check_pieces(pieces, text.shape[0])
    with nogil:
        for i in range(pieces.shape[0]):
            start = &text[pieces[i, AT]]
            end = row_end(start, start + pieces[i, LENGTH])
            at = start
            passed = 0
            while passed < column and at <= end:
                at = field_end(at, end) + 1
                passed += 1
            if at <= end:
                places[i, 0] = at - start
                places[i, 1] = field_end(at, end) - at
    return result


def unquote(uint8_t[::1] text, int64_t[:, ::1] fields):
    """Take the quotes off the fields that begin with one, in place, and shorten their LENGTH."""
    cdef uint8_t* field
    cdef Py_ssize_t i
    cdef int64_t at, kept
    cdef bint in_quotes
    check_pieces(fields, text.shape[0])
    with nogil:
        for i in range(fields.shape[0]):
            field = &text[fields[i, AT]]
            if not fields[i, LENGTH] or field[0] != b'"':
                continue
            in_quotes = True
            at = 1
            kept = 0
            while at < fields[i, LENGTH]:
                if in_quotes and field[at] == b'"':
                    at += 1
                    in_quotes = at < fields[i, LENGTH] and field[at] == b'"'  # Two in a row stand for one.
                    if not in_quotes:
                        continue
                field[kept] = field[at]
                kept += 1
                at += 1
            fields[i, LENGTH] = kept


cdef check_pieces(const int64_t[:, ::1] pieces, int64_t size):
    cdef Py_ssize_t i
    for i in range(pieces.shape[0]):
        if not 0 <= pieces[i, AT] <= pieces[i, AT] + pieces[i, LENGTH] <= size:
            raise ValueError(f"piece {i} is not in the buffer")


def normalise(const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const uint8_t[::1] table, int width, int low):
    """Translate pieces by `table` into one byte for each character. Return that text, and the pieces' places in it.

    A character has `width` bytes, 1 or 2, of which the one at `low` is the less significant. One above 255 becomes "?".
    """
    if table.shape[0] != 256 or not 0 <= low < width <= 2:
        raise ValueError("no such encoding")
    check_pieces(pieces, raw.shape[0])
    placed = np.array(pieces)
    placed[:, LENGTH] //= width
    placed[:, AT] = np.cumsum(placed[:, LENGTH]) - placed[:, LENGTH]
    result = np.empty(placed[:, LENGTH].sum(), np.uint8)
    cdef uint8_t[::1] out = result
    cdef const uint8_t* at
    cdef Py_ssize_t i, _
    cdef Py_ssize_t done = 0
    with nogil:
        for i in range(pieces.shape[0]):
            at = &raw[pieces[i, AT]]
            for _ in range(pieces[i, LENGTH] // width):
                out[done] = 63 if width == 2 and at[1 - low] else table[at[low]]
                at += width
                done += 1
    return result, placed


def count_kinds(const uint8_t[::1] text, const int64_t[:] bounds, int64_t[::1] words, int64_t[::1] numbers):
    """Count, for each column of the rows between `bounds`, its text fields into `words` and its numbers into `numbers`.
    """
    cdef const uint8_t* at
    cdef const uint8_t* end
    cdef const uint8_t* stop
    cdef Py_ssize_t i, column
    cdef double value
    if words.shape[0] != numbers.shape[0]:
        raise ValueError("one count of each kind for each column")
    for i in range(bounds.shape[0] - 1):
        if not 0 <= bounds[i] <= bounds[i + 1] <= text.shape[0]:
            raise ValueError(f"row {i} is not in the text")
    with nogil:
        for i in range(bounds.shape[0] - 1):
            at = &text[bounds[i]]
            end = row_end(at, &text[bounds[i + 1]])
            for column in range(words.shape[0]):
                if at > end:
                    break
                stop = field_end(at, end)
                if field_value(at, stop, &value):
                    numbers[column] += value == value
                else:
                    words[column] += 1
                at = stop + 1


cdef const char* parse_row(
    const uint8_t** cursor, const uint8_t* end, const uint8_t* readable, double* out, Py_ssize_t columns,
    const uint8_t* is_text, int level,
) noexcept nogil:
    # Return what is wrong, if anything. For NOT_A_NUMBER, `cursor` is left at that field.
    cdef const uint8_t* at = cursor[0]
    cdef const uint8_t* stop
    cdef Py_ssize_t taken
    cdef Py_ssize_t column = 0
    cdef Py_ssize_t next_run = 0
    cdef Py_ssize_t next_text = -1 if is_text else columns
    end = row_end(at, end)
    while column < columns:
        if at > end:
            return TOO_FEW
        if next_text < column:
            next_text = find(is_text + column, is_text + columns, True) - is_text
        if column >= next_run and next_text - column > SHORTEST_RUN:
            cursor[0] = at
            taken = fields_parse(level, cursor, end, readable, out, next_text - column, field_value)
            at = cursor[0]
            out += taken
            column += taken
            if taken < SHORTEST_RUN:
                next_run = column + RETRY_AFTER
            if column == columns or at > end:
                continue
        if column == next_text:
            stop = field_end(at, end)
        else:
            stop = number_quickly(at, end, out)
            if not stop or (stop < end and stop[0] != b","):
                stop = field_end(at, end)
                if not field_value(at, stop, out):
                    cursor[0] = at
                    return NOT_A_NUMBER
            out += 1
        at = stop + 1
        column += 1
    return TOO_MANY if at <= end else NULL


cdef class Parser(PieceDecoder):
    """Parses each piece as one row, into its sample's place in `out`, which it must fill exactly.

    `is_text` marks the columns to pass over; it is empty where every column is a number.
    """

    cdef bytes is_text
    cdef const uint8_t* mask  # the bytes of `is_text`, or NULL if it is empty
    cdef Py_ssize_t columns, numeric
    cdef int level

    def __init__(self, bytes is_text not None, int level=best):
        if not 0 <= level <= best:
            raise ValueError(f"this CPU has parser levels 0 to {best}, not {level}")
        self.is_text = is_text
        self.mask = <const uint8_t*>is_text if is_text else NULL
        self.columns = len(is_text)
        self.numeric = is_text.count(0)
        self.level = level

    cdef const char* decode_piece(self, Decoding* job, const int64_t* piece, int64_t* sample) noexcept nogil:
        cdef const uint8_t* start = job.raw + piece[AT]
        cdef const uint8_t* at = start
        if not (sample[AT] >= 0 and 0 <= sample[LENGTH] <= job.out_bytes - sample[AT]):
            return "its sample is not in the buffer"
        if self.mask and sample[LENGTH] != 8 * self.numeric:
            return "its sample has not the size of the table's numbers"
        cdef const char* damage = parse_row(
            &at, start + piece[LENGTH], job.raw + job.raw_bytes, <double*>(job.out + sample[AT]),
            self.columns or sample[LENGTH] // 8, self.mask, self.level,
        )
        if damage == NOT_A_NUMBER:
            job.damage_at = at - start
        return damage

    def decode(self, samples, pieces, raw, out):
        try:
            PieceDecoder.decode(self, samples, pieces, raw, out)
        except CorruptDataError as damage:
            start, length, offset = pieces[damage.piece, [AT, LENGTH, OFFSET]]
            text = bytes(raw[start + damage.offset - offset : start + length][:40])
            quoted = text.split(b'"')[1] if text.startswith(b'"') else None
            reason = damage.reason.format(
                field=(quoted or text.split(b",")[0]).strip().decode(errors="replace"),
                columns=self.columns or samples[damage.piece, LENGTH] // 8,
            )
            raise CorruptDataError(damage.offset, reason, damage.piece) from None
