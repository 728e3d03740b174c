"""Puts paths in order without a Python object for each."""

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
    # Return -1 past the end.
    return <int>PyUnicode_READ(text.kind, text.data, at) if at < text.length else -1


cdef inline int digit(const Text* text, Py_ssize_t at) noexcept:
    # Return -1 for anything else.
    cdef int code = character(text, at)
    if code < 128:
        return code - 48 if 48 <= code <= 57 else -1
    return Py_UNICODE_TODECIMAL(code)


cdef int compare_numbers(const Text* one, Py_ssize_t* i, const Text* other, Py_ssize_t* j) noexcept:
    # Compare the runs of digits at two places, and move past them if they are equal.
    cdef int difference = 0
    while digit(one, i[0]) == 0:
        i[0] += 1
    while digit(other, j[0]) == 0:
        j[0] += 1
    while digit(one, i[0]) >= 0 and digit(other, j[0]) >= 0:
        difference = difference or digit(one, i[0]) - digit(other, j[0])
        i[0] += 1
        j[0] += 1
    return 1 if digit(one, i[0]) >= 0 else -1 if digit(other, j[0]) >= 0 else difference


cdef bint naturally_before(str first, str second) except -1:
    # The order of `dlio.units.natural`.
    cdef Text one = text_of(first)
    cdef Text other = text_of(second)
    cdef Py_ssize_t j
    cdef Py_ssize_t i = 0
    cdef int difference = 0
    while i < one.length and character(&one, i) == character(&other, i):
        i += 1
    while i and digit(&one, i - 1) >= 0:
        i -= 1
    j = i
    while not difference:
        if i == one.length or j == other.length:
            return first < second if i == one.length and j == other.length else i == one.length
        if digit(&one, i) >= 0 and digit(&other, j) >= 0:
            difference = compare_numbers(&one, &i, &other, &j)
        elif digit(&one, i) >= 0 or digit(&other, j) >= 0:
            return digit(&one, i) >= 0
        else:
            difference = character(&one, i) - character(&other, j)
            i += 1
            j += 1
    return difference < 0


cdef str key(Paths paths, int64_t file, bint by_name):
    cdef char[PATH_BYTES] path
    cdef const char* start = path
    if not paths.spell(file, path):
        return paths[file]  # which raises
    if by_name and strrchr(path, b"/"):
        start = strrchr(path, b"/") + 1
    return PyUnicode_DecodeFSDefaultAndSize(start, strlen(start))


def sorted_order(Paths paths not None, *, bint naturally, bint by_name=False):
    """Return the numbers of the paths in their order: as strings, or with `run9` before `run10`.

    With `by_name`, folders do not count. It is a merge sort, which spells each path once in each pass.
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
    cdef str one = None
    cdef str other = None
    while width < count:
        end = 0
        for at in range(count):
            if at == end:
                left = at
                right = min(at + width, count)
                middle = right
                end = min(middle + width, count)
                one = None
                other = None
            if left < middle and right < end:
                one = one or key(paths, source[left], by_name)
                other = other or key(paths, source[right], by_name)
            if left == middle or (right < end and (naturally_before(other, one) if naturally else other < one)):
                target[at] = source[right]
                right += 1
                other = None
            else:
                target[at] = source[left]
                left += 1
                one = None
            if at & 4095 == 4095:
                with nogil:  # the threads that watch the run need their turn
                    pass
                PyErr_CheckSignals()
        source, target = target, source
        width *= 2
    return np.asarray(source)
