"""Generates the rows of a CSV dataset from a seed, and compares rows that were read with them."""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcpy

from dlio._native.content cimport first_difference
from dlio._native.prng cimport draw
from dlio._native.tables cimport AT, ID, LENGTH

cdef enum:
    FIELD = 9  # a generated field is `0.dddddd` and a separator
    CHECKED_AT_ONCE = 16384

FIELD_BYTES = FIELD

cdef char[1000][4] TRIPLES
for _number in range(1000):
    snprintf(TRIPLES[_number], 4, "%03u", <unsigned>_number % 1000U)


cdef uint8_t* put_fields(uint8_t* at, uint8_t* limit, uint64_t key, int64_t* next_column, int64_t size) noexcept nogil:
    # Write a row's fields until the row ends, which sets `next_column` to 0, or until `limit`. It may write up to 2 *
    # FIELD bytes past `limit`. The last field gets as many digits as make the row exactly `size` long.
    cdef int64_t _
    cdef int64_t column = next_column[0]
    cdef int64_t final = max(<int64_t>1, size // FIELD) - 1
    cdef uint64_t bits
    while at < limit:
        bits = draw(key, column)
        at[0] = b"0"
        at[1] = b"."
        if column < final:
            memcpy(at + 2, TRIPLES[(bits >> 32) * 1000 >> 32], 4)
            memcpy(at + 5, TRIPLES[(bits & 0xFFFFFFFFULL) * 1000 >> 32], 4)
            at[8] = b","
            at += FIELD
            column += 1
            continue
        at += 2
        for _ in range(size - final * FIELD - 3):
            at[0] = 48 + bits % 10
            at += 1
            bits //= 10
        at[0] = b"\n"
        at += 1
        column = 0
        break
    next_column[0] = column
    return at


def generate(uint8_t[::1] out, uint64_t key, int64_t row, int64_t column, int64_t end_row, int64_t row_bytes):
    """Write generated fields to `out`, from `column` of `row` until `end_row` or until it is nearly full.

    Return (bytes, row, column).
    """
    if row_bytes < 4 or out.shape[0] < 4 * FIELD:
        raise ValueError("the row or the buffer is too small")
    cdef uint8_t* at = &out[0]
    cdef uint8_t* limit = at + out.shape[0] - 2 * FIELD
    with nogil:
        while row < end_row and at < limit:
            at = put_fields(at, limit, draw(key, row), &column, row_bytes)
            row += not column
    return at - &out[0], row, column


def compare(
    uint64_t key, const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const int64_t[:, ::1] samples,
    const int64_t[:] row_bytes,
):
    """Return the first wrong byte of generated rows as (piece, offset in it, found, wanted), or None.

    A row of the wrong length is caught too, because the newline of the shorter row meets a byte of the longer.
    """
    cdef uint8_t[CHECKED_AT_ONCE + 2 * FIELD] wanted
    cdef const uint8_t* found = NULL
    cdef Py_ssize_t i
    cdef int64_t take, column
    cdef int64_t done = 0
    cdef int64_t wrong = -1
    if not pieces.shape[0] == samples.shape[0] == row_bytes.shape[0]:
        raise ValueError("one piece and one size for each sample")
    with nogil:
        for i in range(pieces.shape[0]):
            done = 0
            column = 0
            while done < min(pieces[i, LENGTH], row_bytes[i]):
                found = &raw[pieces[i, AT] + done]
                take = put_fields(
                    wanted, &wanted[CHECKED_AT_ONCE], draw(key, samples[i, ID]), &column, row_bytes[i]
                ) - &wanted[0]
                wrong = first_difference(found, wanted, min(take, pieces[i, LENGTH] - done))
                if wrong >= 0:
                    break
                done += take
            if wrong >= 0:
                break
    return None if wrong < 0 else (i, done + wrong, found[wrong], wanted[wrong])
