"""Finds lines of text, turns them into UTF-8, and generates them.

A line ends at LF, CRLF or CR. A table of lines has their AT and LENGTH in a buffer, without the line ends.
"""

import numpy as np

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memchr, memcpy

from dlio._native.content cimport Content, first_difference
from dlio._native.tables cimport AT, ID, LENGTH, ROW, WIDTH
from dlio._native.utf8 cimport HIGH_BITS, REPLACEMENT, character_bytes, check_places, joined_surrogates, put_character

cdef enum:
    GROWTH = 3
    MOST_LINES_AT_ONCE = 1 << 16
    CHECKED_AT_ONCE = 16384

ENCODINGS = ("utf_8", "cp1252", "utf_16_le", "utf_16_be")
MOST_GROWTH = GROWTH  # how many bytes of UTF-8 one byte of another encoding may become

cdef uint32_t[256] WINDOWS_CHARACTERS
for _byte in range(256):  # Windows itself reads the five bytes without a character as Latin-1 does.
    WINDOWS_CHARACTERS[_byte] = ord(bytes([_byte]).decode("cp1252", "ignore") or chr(_byte))

cdef const char* ALPHABET = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"


cdef inline int unit_bytes(int64_t encoding) noexcept nogil:
    return 2 if encoding >= UTF_16_LE else 1


cdef inline uint32_t unit_at(const uint8_t* at, int64_t encoding) noexcept nogil:
    if encoding < UTF_16_LE:
        return at[0]
    return at[0] | at[1] << 8 if encoding == UTF_16_LE else at[1] | at[0] << 8


cdef inline bint is_blank(uint32_t unit) noexcept nogil:
    return unit == 32 or unit == 9 or unit == 26  # 26 is the end-of-file mark of DOS.


cdef inline bint ends_line(uint32_t unit) noexcept nogil:
    return unit == 10 or unit == 13


cdef inline int mark_bytes(int64_t encoding) noexcept nogil:
    return 2 if encoding >= UTF_16_LE else 3


cdef inline bint is_mark(const uint8_t* at, int64_t encoding) noexcept nogil:
    # Whether a byte-order mark lies at `at`. Files that were joined have one at the start of each part.
    if encoding >= UTF_16_LE:
        return unit_at(at, encoding) == 0xFEFF
    return at[0] == 0xEF and at[1] == 0xBB and at[2] == 0xBF


cdef inline const uint8_t* find_byte(const uint8_t* start, const uint8_t* end, int byte) noexcept nogil:
    cdef const void* found = memchr(start, byte, end - start)
    return <const uint8_t*>found if found else end


def find(const uint8_t[::1] block, int encoding, bint last):
    """Find the whole lines at the start of `block`. `last` says that no bytes follow it.

    Return the table of those that are not blank, the bytes that were used, and the count of lines with the blank ones.
    A line's ROW is its place in that count. Call again with the bytes that were not used.
    """
    result = np.zeros((min(block.shape[0] // 2 + 1, MOST_LINES_AT_ONCE), WIDTH), np.int64)
    if not block.shape[0]:
        return result[:0], 0, 0
    cdef int64_t[:, ::1] lines = result
    cdef int width = unit_bytes(encoding)
    cdef const uint8_t* base = &block[0]
    cdef const uint8_t* end = base + block.shape[0] - block.shape[0] % width
    cdef const uint8_t* at = base
    cdef const uint8_t* feed = NULL
    cdef const uint8_t* carriage_return = NULL
    cdef const uint8_t* stop
    cdef const uint8_t* word
    cdef Py_ssize_t found = 0
    cdef int64_t seen = 0
    with nogil:
        while at < end and found < lines.shape[0]:
            if width == 1:
                if feed < at:
                    feed = find_byte(at, end, 10)
                if carriage_return < at:
                    carriage_return = find_byte(at, end, 13)
                stop = feed if feed < carriage_return else carriage_return
            else:
                stop = at
                while stop < end and not ends_line(unit_at(stop, encoding)):
                    stop += width
            if not last and end - stop <= width:  # The line may go on, or an LF may follow its CR.
                break
            while stop - at >= mark_bytes(encoding) and is_mark(at, encoding):
                at += mark_bytes(encoding)
            word = at
            while word < stop and is_blank(unit_at(word, encoding)):
                word += width
            if word < stop:
                lines[found, AT] = at - base
                lines[found, LENGTH] = stop - at
                lines[found, ROW] = seen
                found += 1
            seen += 1
            at = stop + width if stop < end else end
            if at < end and unit_at(stop, encoding) == 13 and unit_at(at, encoding) == 10:
                at += width
    return result[:found], at - base, seen


def count_utf8(const uint8_t[::1] text):
    """Return how many characters beyond ASCII the text has as UTF-8, and how many of its bytes are not UTF-8."""
    cdef Py_ssize_t size = text.shape[0]
    cdef Py_ssize_t at = 0
    cdef int64_t characters = 0
    cdef int64_t strays = 0
    cdef uint64_t word
    cdef int length
    with nogil:
        while at < size:
            if size - at >= 8:
                memcpy(&word, &text[at], 8)
                if not word & HIGH_BITS:
                    at += 8
                    continue
            length = character_bytes(&text[at], &text[0] + size)
            characters += length > 1
            strays += length == 0
            at += max(length, 1)
    return characters, strays


cdef const uint8_t* line_end(const uint8_t* start, const uint8_t* end, int64_t encoding) noexcept nogil:
    # Return the end of a line's text. Its piece also holds its line end, and any blank lines after that.
    cdef int width = unit_bytes(encoding)
    cdef const uint8_t* at = end
    while at - start >= width:
        if ends_line(unit_at(at - width, encoding)):
            at -= width
            end = at
        elif is_blank(unit_at(at - width, encoding)):
            at -= width
        elif at - start >= mark_bytes(encoding) and is_mark(at - mark_bytes(encoding), encoding):
            at -= mark_bytes(encoding)
        else:
            break
    return end


def trimmed(const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const int64_t[:] encodings):
    """Return the table of the lines with which the pieces begin. Each piece has its own encoding."""
    check_places(pieces, raw.shape[0])
    if encodings.shape[0] != pieces.shape[0]:
        raise ValueError("one encoding for each piece")
    result = np.array(pieces)
    cdef int64_t[:, ::1] lines = result
    cdef const uint8_t* start
    cdef Py_ssize_t i
    with nogil:
        for i in range(lines.shape[0]):
            start = &raw[lines[i, AT]]
            lines[i, LENGTH] = line_end(start, start + lines[i, LENGTH], encodings[i]) - start
    return result


cdef uint8_t* put_utf8(uint8_t* out, const uint8_t* at, const uint8_t* end, int64_t encoding) noexcept nogil:
    cdef int width = unit_bytes(encoding)
    cdef uint32_t character
    if encoding == UTF_8:
        memcpy(out, at, end - at)
        return out + (end - at)
    while end - at >= width:
        character = WINDOWS_CHARACTERS[at[0]] if width == 1 else unit_at(at, encoding)
        at += width
        if 0xD800 <= character < 0xE000:
            character = joined_surrogates(character, unit_at(at, encoding)) if end - at >= 2 else REPLACEMENT
            at += 2 * (character != REPLACEMENT)
        out = put_character(out, character)
    return out


def as_utf8(const uint8_t[::1] raw, const int64_t[:, ::1] lines, const int64_t[:] encodings):
    """Return the lines end to end in UTF-8, and their table there. Each line has its own encoding."""
    check_places(lines, raw.shape[0])
    if encodings.shape[0] != lines.shape[0]:
        raise ValueError("one encoding for each line")
    table = np.array(lines)
    result = np.empty(GROWTH * table[:, LENGTH].sum(), np.uint8)
    cdef int64_t[:, ::1] placed = table
    cdef uint8_t[::1] text = result
    cdef uint8_t* base = &text[0]
    cdef uint8_t* out = base
    cdef const uint8_t* start
    cdef Py_ssize_t i
    with nogil:
        for i in range(lines.shape[0]):
            start = &raw[lines[i, AT]]
            placed[i, AT] = out - base
            out = put_utf8(out, start, start + lines[i, LENGTH], encodings[i])
            placed[i, LENGTH] = out - base - placed[i, AT]
    return result[:out - base], table


def copy(const uint8_t[::1] text, const int64_t[:, ::1] lines, int64_t[:, ::1] samples, uint8_t[::1] out):
    """Copy each line to its sample's place in `out`, and give the sample the line's length."""
    cdef Py_ssize_t i
    check_places(lines, text.shape[0])
    check_places(samples, out.shape[0])
    if lines.shape[0] != samples.shape[0] or np.any(np.greater(lines[:, LENGTH], samples[:, LENGTH])):
        raise ValueError("a sample with room for each line")
    with nogil:
        for i in range(lines.shape[0]):
            memcpy(&out[samples[i, AT]], &text[lines[i, AT]], lines[i, LENGTH])
            samples[i, LENGTH] = lines[i, LENGTH]


cdef class LineEncoder:
    """Generates lines. Each is `before`, a letter for each byte of its sample's content, and `after`."""

    cdef Content content
    cdef const uint8_t[::1] before
    cdef const uint8_t[::1] after

    def __init__(self, Content content not None, bytes before, bytes after):
        self.content = content
        self.before = before
        self.after = after

    cdef void put(self, uint8_t* out, int64_t length, int64_t sample, int64_t offset, int64_t size) noexcept nogil:
        # Write `length` bytes from `offset` of a line that takes `size` bytes in all.
        cdef int64_t letters_start = self.before.shape[0]
        cdef int64_t letters_end = size - self.after.shape[0]
        cdef int64_t first = max(offset, letters_start)
        cdef int64_t end = min(offset + length, letters_end)
        cdef int64_t i
        for i in range(offset, min(offset + length, letters_start)):
            out[i - offset] = self.before[i]
        if first < end:
            self.content.put(
                out + first - offset, end - first, sample, first - letters_start, letters_end - letters_start
            )
        for i in range(first - offset, end - offset):
            out[i] = ALPHABET[out[i] & 63]
        for i in range(max(offset, letters_end), offset + length):
            out[i - offset] = self.after[i - letters_end]

    def fill(self, uint8_t[::1] out, int64_t sample, int64_t offset, int64_t size):
        """Fill `out` with lines of `size` bytes each, from `offset` bytes after the start of the line of `sample`."""
        cdef int64_t take
        cdef int64_t done = 0
        if size <= self.before.shape[0] + self.after.shape[0] or offset < 0:
            raise ValueError("the line is too short")
        with nogil:
            while done < out.shape[0]:
                sample += offset // size
                offset %= size
                take = min(size - offset, out.shape[0] - done)
                self.put(&out[done], take, sample, offset, size)
                offset += take
                done += take

    def compare(
        self, const uint8_t[::1] raw, const int64_t[:, ::1] pieces, const int64_t[:, ::1] samples,
        const int64_t[:] sizes,
    ):
        """Return the first wrong byte of generated lines as (piece, offset in it, found, wanted), or None.

        A line of the wrong length is caught too, because the end of the shorter line meets a letter of the longer.
        """
        cdef uint8_t[CHECKED_AT_ONCE] wanted
        cdef const uint8_t* found = NULL
        cdef Py_ssize_t i
        cdef int64_t take, length
        cdef int64_t done = 0
        cdef int64_t wrong = -1
        check_places(pieces, raw.shape[0])
        if not pieces.shape[0] == samples.shape[0] == sizes.shape[0]:
            raise ValueError("one piece and one size for each sample")
        with nogil:
            for i in range(pieces.shape[0]):
                length = min(pieces[i, LENGTH], sizes[i])
                done = 0
                while done < length:
                    found = &raw[pieces[i, AT] + done]
                    take = min(length - done, <int64_t>CHECKED_AT_ONCE)
                    self.put(wanted, take, samples[i, ID], done, sizes[i])
                    wrong = first_difference(found, wanted, take)
                    if wrong >= 0:
                        break
                    done += take
                if wrong >= 0:
                    break
        return None if wrong < 0 else (i, done + wrong, found[wrong], wanted[wrong])
