"""Sorts paths without a Python object for each.

Each path has a key, and keys compare as plain bytes. A key is never stored. It is compared with that of one path, the
pivot, and 64 bits record on which side it lies, where it first differs, and its next few bytes. NumPy sorts those
codes. Paths with equal codes are sorted again, around a pivot of their own. So most paths are written out only once.
"""

import re

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy, memset, strlen

from dlio._native.paths cimport PATH_BYTES, Paths

cdef extern from "Python.h":
    str PyUnicode_DecodeFSDefaultAndSize(const char* text, Py_ssize_t length)

cdef extern from "<string.h>" nogil:
    void* memrchr(const void* text, int byte, size_t length)

cdef extern from * nogil:
    int __builtin_ctzll(uint64_t value)
    uint64_t __builtin_bswap64(uint64_t value)

cdef enum:
    WORD = 8
    # A byte of a path takes at most 4 in the natural part of a key, and 3 in the plain part.
    KEY_BYTES = 7 * PATH_BYTES + 4 * WORD
    PLACE_BITS = 15  # enough for any place in a key
    CODE_BYTES = 6  # of a key, in its code
    FEW = 16  # So many codes are sorted without NumPy.

cdef uint64_t AS_PIVOT = 1ULL << 63
cdef object DIGIT = re.compile(r"\d")


cdef inline bint is_digit(uint8_t character) noexcept:
    return <uint8_t>(character - 48) < 10


cdef uint8_t* put_naturally(uint8_t* out, const uint8_t* text, const uint8_t* end) noexcept:
    # Copy text. A number becomes a 0, which sorts before any character, its length, and its digits in pairs.
    cdef const uint8_t* first
    cdef Py_ssize_t length
    while text < end:
        if not is_digit(text[0]):
            out[0] = text[0]
            out += 1
            text += 1
            continue
        while text < end and text[0] == 48:
            text += 1
        first = text
        while text < end and is_digit(text[0]):
            text += 1
        length = text - first
        out[0] = 0
        out[1] = min(length + 1, 255)
        out += 2
        if length + 1 >= 255:
            out[0] = length >> 8
            out[1] = length & 255
            out += 2
        while first < text:
            out[0] = (first[0] - 48) << 4 | (first[1] - 48 if first + 1 < text else 0)
            out += 1
            first += 2
    return out


cdef bint is_ascii(const char* text, Py_ssize_t length) noexcept:
    # The text must be followed by a word of zeros.
    cdef uint64_t word
    cdef uint64_t seen = 0
    cdef Py_ssize_t at
    for at in range(0, length, WORD):
        memcpy(&word, text + at, WORD)
        seen |= word
    return not seen & 0x8080808080808080ULL


def _ascii_digit(match):
    return str(int(match[0]))


cdef class Sorter:
    cdef Paths paths
    cdef bint naturally, by_name
    cdef object order_array, codes_array
    cdef int64_t[::1] order
    cdef uint64_t[::1] codes
    cdef uint8_t[KEY_BYTES] pivot
    cdef uint8_t[KEY_BYTES] key
    # `key` still begins with the key of this folder, which the next path is likely to have too.
    cdef char[PATH_BYTES] folder
    cdef Py_ssize_t folder_bytes, folder_key_bytes
    cdef int64_t keys_made

    def __init__(self, Paths paths, bint naturally, bint by_name):
        self.paths = paths
        self.naturally = naturally
        self.by_name = by_name
        self.order_array = np.arange(paths.count)
        self.codes_array = np.empty(paths.count, np.uint64)
        self.order = self.order_array
        self.codes = self.codes_array

    cdef uint8_t* put_unicode(self, const char* text, Py_ssize_t length) except NULL:
        # UTF-8 sorts as code points do. Bytes that do not decode must sort as the surrogates that stand for them.
        cdef str decoded = PyUnicode_DecodeFSDefaultAndSize(text, length)
        cdef bytes encoded
        cdef uint8_t* out = self.key
        self.folder_bytes = 0
        self.folder_key_bytes = 0
        if self.naturally:
            encoded = DIGIT.sub(_ascii_digit, decoded).encode("utf-8", "surrogatepass")
            out = put_naturally(out, encoded, <const uint8_t*>encoded + len(encoded))
            memset(out, 0, 2)
            out += 2
        encoded = decoded.encode("utf-8", "surrogatepass")
        memcpy(out, <const char*>encoded, len(encoded))
        return out + len(encoded)

    cdef uint8_t* put_ascii(self, const char* text, Py_ssize_t name, Py_ssize_t length) noexcept:
        cdef const uint8_t* start = <const uint8_t*>text
        cdef uint8_t* out = self.key
        if self.naturally:
            if name != self.folder_bytes or memcmp(text, self.folder, name):
                memcpy(self.folder, text, name)
                self.folder_bytes = name
                self.folder_key_bytes = put_naturally(out, start, start + name) - out
            out = put_naturally(out + self.folder_key_bytes, start + name, start + length)
            memset(out, 0, 2)  # The end sorts before a number. The plain text then decides between 1 and 01.
            out += 2
        memcpy(out, text, length)
        return out + length

    cdef Py_ssize_t make_key(self, int64_t file) except -1:
        # Write the key, and two words of zeros after it. Return its length.
        cdef char[PATH_BYTES + WORD] path
        cdef const char* text = path
        cdef uint8_t* end
        if not self.paths.spell(file, path):
            self.paths[file]  # This raises the error for a path that is too long.
        cdef Py_ssize_t length = strlen(path)
        cdef const char* slash = <const char*>memrchr(path, b"/", length)
        cdef Py_ssize_t name = slash + 1 - text if slash else 0
        memset(&path[length], 0, WORD)
        if self.by_name:
            text += name
            length -= name
            name = 0
        end = self.put_ascii(text, name, length) if is_ascii(text, length) else self.put_unicode(text, length)
        memset(end, 0, 2 * WORD)
        self.keys_made += 1
        if self.keys_made % 16384 == 0:
            with nogil:  # Let the threads that watch the run take the GIL.
                pass
            PyErr_CheckSignals()
        return end - self.key

    cdef uint64_t code(self, Py_ssize_t length) noexcept:
        # Compare the key with the pivot's, up to the end of the shorter one and the zero after it.
        cdef uint64_t ours, theirs
        cdef Py_ssize_t at
        for at in range(0, length + 1, WORD):
            memcpy(&ours, &self.key[at], WORD)
            memcpy(&theirs, &self.pivot[at], WORD)
            if ours != theirs:
                at += __builtin_ctzll(ours ^ theirs) >> 3
                memcpy(&ours, &self.key[at], WORD)
                ours = __builtin_bswap64(ours) >> 8 * (WORD - CODE_BYTES)
                if self.key[at] < self.pivot[at]:
                    return <uint64_t>at << 8 * CODE_BYTES | ours
                return AS_PIVOT | <uint64_t>((1 << PLACE_BITS) - 1 - at) << 8 * CODE_BYTES | ours
        return AS_PIVOT

    cdef int sort_codes(self, int64_t start, int64_t end) except -1:
        cdef int64_t at, place, file
        cdef uint64_t code
        cdef int64_t[::1] moved
        if end - start > FEW:
            codes = self.codes_array[start:end]
            moved = codes.argsort()
            for at in range(end - start):  # This is done in place, to spare an array as long as the listing.
                moved[at] = self.order[start + moved[at]]
            self.order[start:end] = moved
            codes.sort()
            return 0
        for at in range(start + 1, end):
            code = self.codes[at]
            file = self.order[at]
            place = at
            while place > start and self.codes[place - 1] > code:
                self.codes[place] = self.codes[place - 1]
                self.order[place] = self.order[place - 1]
                place -= 1
            self.codes[place] = code
            self.order[place] = file
        return 0

    cdef int sort(self, int64_t start, int64_t end) except -1:
        # Paths with equal codes share at least CODE_BYTES more of their keys, which bounds the depth.
        cdef int64_t at, equal_end
        cdef Py_ssize_t pivot_bytes = self.make_key(self.order[start])
        memcpy(self.pivot, self.key, pivot_bytes + 2 * WORD)
        for at in range(start, end):
            self.codes[at] = self.code(min(self.make_key(self.order[at]), pivot_bytes))
        self.sort_codes(start, end)
        at = start
        while at < end:
            equal_end = at + 1
            while equal_end < end and self.codes[equal_end] == self.codes[at]:
                equal_end += 1
            if equal_end - at > 1 and self.codes[at] == AS_PIVOT:
                self.order_array[at:equal_end].sort()  # Equal paths keep their order.
            elif equal_end - at > 1:
                self.sort(at, equal_end)
            at = equal_end
        return 0


def sorted_order(Paths paths not None, *, bint naturally, bint by_name=False):
    """Return the numbers of the paths in sorted order: as plain strings, or `naturally`, as `units.natural` does.

    With `by_name`, folders are ignored.
    """
    cdef Sorter sorter = Sorter(paths, naturally, by_name)
    if paths.count > 1:
        sorter.sort(0, paths.count)
    return sorter.order_array
