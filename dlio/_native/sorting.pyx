"""Sorts paths without a Python object for each."""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND, PyUnicode_READ
from libc.stdint cimport int64_t
from libc.string cimport strlen, strrchr

from dlio._native.paths cimport PATH_BYTES, Paths

cdef extern from "Python.h":
    str PyUnicode_DecodeFSDefaultAndSize(const char* text, Py_ssize_t length)
    int Py_UNICODE_TODECIMAL(Py_UCS4 character)


cdef struct Text:
    void* data
    int kind
    Py_ssize_t length


cdef inline Text text_of(str string):
    return Text(PyUnicode_DATA(string), PyUnicode_KIND(string), len(string))


cdef inline int character(const Text* text, Py_ssize_t at) noexcept:
    # Return the character at `at`, or -1 past the end.
    return <int>PyUnicode_READ(text.kind, text.data, at) if at < text.length else -1


cdef inline int digit(const Text* text, Py_ssize_t at) noexcept:
    # Return the value of the digit at `at`, or -1 if there is no digit.
    cdef int code = character(text, at)
    if code < 128:
        return code - 48 if 48 <= code <= 57 else -1
    return Py_UNICODE_TODECIMAL(code)


cdef int compare_numbers(const Text* left, Py_ssize_t* i, const Text* right, Py_ssize_t* j) noexcept:
    # Compare the runs of digits at two places, and move past them if they are equal.
    cdef int difference = 0
    while digit(left, i[0]) == 0:
        i[0] += 1
    while digit(right, j[0]) == 0:
        j[0] += 1
    while digit(left, i[0]) >= 0 and digit(right, j[0]) >= 0:
        difference = difference or digit(left, i[0]) - digit(right, j[0])
        i[0] += 1
        j[0] += 1
    return 1 if digit(left, i[0]) >= 0 else -1 if digit(right, j[0]) >= 0 else difference


cdef bint naturally_before(str first, str second) except -1:
    # Compare in the order of `dlio.units.natural`.
    cdef Text left = text_of(first)
    cdef Text right = text_of(second)
    cdef Py_ssize_t j
    cdef Py_ssize_t i = 0
    cdef int difference = 0
    while i < left.length and character(&left, i) == character(&right, i):
        i += 1
    while i and digit(&left, i - 1) >= 0:
        i -= 1
    j = i
    while not difference:
        if i == left.length or j == right.length:
            return first < second if i == left.length and j == right.length else i == left.length
        if digit(&left, i) >= 0 and digit(&right, j) >= 0:
            difference = compare_numbers(&left, &i, &right, &j)
        elif digit(&left, i) >= 0 or digit(&right, j) >= 0:
            return digit(&left, i) >= 0
        else:
            difference = character(&left, i) - character(&right, j)
            i += 1
            j += 1
    return difference < 0


cdef str key(Paths paths, int64_t file, bint by_name):
    cdef char[PATH_BYTES] path
    cdef const char* start = path
    if not paths.spell(file, path):
        return paths[file]  # this raises the error for a path that is too long
    if by_name and strrchr(path, b"/"):
        start = strrchr(path, b"/") + 1
    return PyUnicode_DecodeFSDefaultAndSize(start, strlen(start))


def sorted_order(Paths paths not None, *, bint naturally, bint by_name=False):
    """Return the numbers of the paths in sorted order: as plain strings, or `naturally`, with `run9` before `run10`.

    With `by_name`, folders are ignored. A merge sort is used because it decodes each path only once a pass.
    """
    cdef int64_t[::1] source = np.arange(paths.count)
    cdef int64_t[::1] target = np.empty(paths.count, np.int64)
    cdef int64_t at
    cdef int64_t count = paths.count
    cdef int64_t width = 1
    cdef int64_t left = 0
    cdef int64_t right = 0
    cdef int64_t middle = 0
    cdef int64_t end = 0
    cdef str left_key = None
    cdef str right_key = None
    while width < count:
        end = 0
        for at in range(count):
            if at == end:
                left = at
                right = min(at + width, count)
                middle = right
                end = min(middle + width, count)
                left_key = None
                right_key = None
            if left < middle and right < end:
                left_key = left_key or key(paths, source[left], by_name)
                right_key = right_key or key(paths, source[right], by_name)
            if left == middle or (
                right < end and (naturally_before(right_key, left_key) if naturally else right_key < left_key)
            ):
                target[at] = source[right]
                right += 1
                right_key = None
            else:
                target[at] = source[left]
                left += 1
                left_key = None
            if at & 4095 == 4095:
                with nogil:  # let the threads that watch the run take the GIL
                    pass
                PyErr_CheckSignals()
        source, target = target, source
        width *= 2
    return np.asarray(source)
