"""Looks at the name of every file of a listing, so that Python need look at only a few of them.

A loop in Python takes 0.5 to 3 us for a name, and reading a small file takes little more. Digits are those of ASCII.
"""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset, strlen

from dlio._native.paths cimport PATH_BYTES, Paths

cdef extern from "<string.h>" nogil:
    void* memrchr(const void* text, int byte, size_t length)

cdef enum:
    WORD = 8
    SLOT_BITS = 12
    SLOTS = 1 << SLOT_BITS
    MOST_DIGITS = 18  # of a number that is sure to fit


cdef struct Path:
    char[PATH_BYTES + WORD] text
    Py_ssize_t name  # where the name begins, after the last slash
    Py_ssize_t end


cdef int load(Paths paths, int64_t file, Path* path) except -1:
    if not paths.spell(file, path.text):
        paths[file]  # This raises the error for a path that is too long.
    path.end = strlen(path.text)
    cdef const char* slash = <const char*>memrchr(path.text, b"/", path.end)
    path.name = slash + 1 - path.text if slash else 0
    return 0


cdef inline uint64_t mixed(uint64_t state, uint64_t word) noexcept:
    state = (state ^ word) * 0xBF58476D1CE4E5B9ULL
    state = (state ^ state >> 32) * 0x94D049BB133111EBULL
    return state ^ state >> 29


cdef inline uint64_t hashed(uint64_t state, const char* text, Py_ssize_t length) noexcept:
    # A whole word must be readable at the end of the text. All machines that dlio runs on are little-endian.
    cdef uint64_t word
    state += length * 0x9E3779B97F4A7C15ULL
    while length >= WORD:
        memcpy(&word, text, WORD)
        state = mixed(state, word)
        text += WORD
        length -= WORD
    memcpy(&word, text, WORD)
    return mixed(state, word & ((1ULL << 8 * length) - 1))


cdef inline bint is_digit(char character) noexcept:
    return <uint8_t>(character - 48) < 10


cdef inline void zero_digits(Path* path) noexcept:
    # Write a 0 for each digit of the name, but not in a suffix such as .h5.
    cdef const char* dot = <const char*>memrchr(&path.text[path.name], b".", path.end - path.name)
    cdef Py_ssize_t end = dot - path.text if dot and not is_digit(dot[1]) else path.end
    cdef Py_ssize_t at
    for at in range(path.name, end):
        path.text[at] = 48 if is_digit(path.text[at]) else path.text[at]


def grouped(Paths paths not None, *, bint by_name):
    """Group the files of each folder, or with `by_name` those in it whose names differ only in the values of digits.

    The digits of a suffix such as .h5 count. Return the first file of each group, in order, and the group of each file.
    Only some thousands of groups are remembered, so files that lie far apart may be in two groups that are alike.
    """
    firsts_array = np.empty(paths.count, np.int64)  # Only the pages that are written take memory.
    groups_array = np.empty(paths.count, np.int32)
    cdef int64_t[::1] firsts = firsts_array
    cdef int32_t[::1] groups = groups_array
    cdef uint64_t[SLOTS] hashes
    cdef int32_t[SLOTS] numbers
    cdef Path path
    cdef uint64_t value, slot
    cdef int64_t file
    cdef int32_t count = 0
    memset(numbers, -1, sizeof(numbers))
    for file in range(paths.count):
        load(paths, file, &path)
        if by_name:
            zero_digits(&path)
        value = hashed(0, path.text, path.end if by_name else path.name)
        slot = value >> (64 - SLOT_BITS)
        if numbers[slot] < 0 or hashes[slot] != value:
            hashes[slot] = value
            numbers[slot] = count
            firsts[count] = file
            count += 1
        groups[file] = numbers[slot]
    return firsts_array[:count].copy(), groups_array


cdef inline Py_ssize_t digits_end(const Path* path, Py_ssize_t at) noexcept:
    while is_digit(path.text[at]):
        at += 1
    return at


cdef inline int64_t number_in(const Path* path, Py_ssize_t start, Py_ssize_t end) noexcept:
    cdef int64_t number = 0
    cdef Py_ssize_t at
    for at in range(start, end):
        number = 10 * number + path.text[at] - 48
    return number


cdef inline bint is_dash(char character) noexcept:
    return character == b"-" or character == b"_"


cdef inline bint is_of(const char* text) noexcept:
    return is_dash(text[0]) and text[1] == b"o" and text[2] == b"f" and is_dash(text[3])


def shard_numbers(Paths paths not None):
    """Read the first `3-of-8` or `3_of_8` of each name, whose numbers have up to 18 digits.

    Return four rows: a hash of the series, which is the name before those numbers and the total as it is written; a
    hash of the series and its folder; the number; and the total. A name that has none gets a total of -1.
    """
    result = np.zeros((4, paths.count), np.int64)
    cdef int64_t[:, ::1] rows = result
    cdef Path path
    cdef Py_ssize_t start, end, total_end
    cdef int64_t file
    cdef uint64_t series
    for file in range(paths.count):
        load(paths, file, &path)
        rows[3, file] = -1
        start = path.name
        while start < path.end:
            end = digits_end(&path, start)
            if 0 < end - start <= MOST_DIGITS and is_of(&path.text[end]):
                total_end = digits_end(&path, end + 4)
                if 0 < total_end - end - 4 <= MOST_DIGITS:
                    series = hashed(0, &path.text[path.name], start - path.name)
                    series = hashed(series, &path.text[end + 4], total_end - end - 4)
                    rows[0, file] = series
                    rows[1, file] = hashed(series, path.text, path.name)
                    rows[2, file] = number_in(&path, start, end)
                    rows[3, file] = number_in(&path, end + 4, total_end)
                    break
            start = end + 1
    return result


def dealt_names(Paths paths not None):
    """Return a hash of each name, or None unless the names are all the same but for the N of each `_N_of_8`."""
    result = np.empty(paths.count, np.int64)
    cdef int64_t[::1] names = result
    cdef Path path
    cdef Py_ssize_t at, end, done
    cdef int64_t file
    cdef uint64_t series
    cdef uint64_t first_series = 0
    for file in range(paths.count):
        load(paths, file, &path)
        series = 0
        done = path.name
        at = path.name
        while at < path.end:
            end = digits_end(&path, at + 1) if path.text[at] == b"_" else at + 1
            if end > at + 1 and is_of(&path.text[end]) and is_digit(path.text[end + 4]):
                if path.text[end] == b"_" and path.text[end + 3] == b"_":
                    series = hashed(series, &path.text[done], at - done)
                    end += 4
                    done = end
            at = end
        series = hashed(series, &path.text[done], path.end - done)
        if file and series != first_series:
            return None
        first_series = series
        names[file] = hashed(0, &path.text[path.name], path.end - path.name)
    return result
