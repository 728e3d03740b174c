"""Covers the ranges of a file that some row groups need with requests, and finds the ranges in their buffer."""

import numpy as np

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t

from dlio._native.rows cimport Piece, bytes_of
from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, PIECE, WIDTH

cdef enum:
    CHUNK_WORDS = 5


def covering(
    int64_t file, int64_t first_group, const int64_t[:, :] offsets, const int64_t[:, :] sizes, int64_t widest_gap=0
):
    """Return requests for some ranges, to lie end to end in a buffer. The arrays have a row for each group.

    No request serves two groups, and each has its group's number as its PIECE.
    """
    cdef Py_ssize_t group, i
    cdef Py_ssize_t count = 0
    cdef int64_t used = 0
    cdef int64_t* request = NULL
    if offsets.shape[0] != sizes.shape[0] or offsets.shape[1] != sizes.shape[1]:
        raise ValueError("a size for each offset")
    result = np.empty((offsets.shape[0] * offsets.shape[1], WIDTH), np.int64)
    cdef int64_t[:, ::1] requests = result
    for group in range(offsets.shape[0]):
        for i in range(offsets.shape[1]):
            if not i or not 0 <= offsets[group, i] - request[OFFSET] - request[LENGTH] <= widest_gap:
                request = &requests[count, 0]
                count += 1
                request[FILE] = file
                request[AT] = used
                request[OFFSET] = offsets[group, i]
                request[PIECE] = first_group + group
                request[FLAGS] = 0
            request[LENGTH] = offsets[group, i] + sizes[group, i] - request[OFFSET]
            used = request[AT] + request[LENGTH]
    return result[:count]


cdef struct Search:
    # How far the ranges so far have come in their requests.
    const int64_t* request
    const int64_t* end
    int64_t covered  # the bytes of the current request that earlier ranges reach


cdef Search search_in(requests) except *:
    cdef Piece table = bytes_of(requests, False)
    cdef const int64_t* first = <const int64_t*>table.data
    return Search(first, first + table.size // (WIDTH * sizeof(int64_t)) * WIDTH, 0)


cdef int64_t place_of_next(Search* search, int64_t offset, int64_t size) except? -1:
    # Ranges that overlap in the file get separate bytes, which a decoder may change.
    cdef int64_t within
    while search.request < search.end:
        within = offset - search.request[OFFSET]
        if search.covered <= within <= search.request[LENGTH] - size:
            search.covered = within + size
            return search.request[AT] + within
        search.request += WIDTH
        search.covered = 0
    raise ValueError("the requests do not cover the ranges")


def places_of(requests, const int64_t[:, :] offsets, const int64_t[:, :] sizes):
    """Return where in the buffer each of the ranges lies that `covering` made the requests for."""
    cdef Py_ssize_t group, i
    cdef Search search = search_in(requests)
    if offsets.shape[0] != sizes.shape[0] or offsets.shape[1] != sizes.shape[1]:
        raise ValueError("a size for each offset")
    result = np.empty((offsets.shape[0], offsets.shape[1]), np.int64)
    cdef int64_t[:, ::1] places = result
    for group in range(offsets.shape[0]):
        for i in range(offsets.shape[1]):
            places[group, i] = place_of_next(&search, offsets[group, i], sizes[group, i])
    return result


cdef struct Figures:
    # A table of unsigned integers of any width, with a row for each group.
    const void* data
    Py_ssize_t width, groups, columns


cdef Figures figures_of(array) except *:
    cdef Py_buffer view
    cdef Figures figures = Figures(NULL, 0, -1, -1)
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS)
    if view.ndim == 2 and view.itemsize in (1, 2, 4, 8):
        figures = Figures(view.buf, view.itemsize, view.shape[0], view.shape[1])
    PyBuffer_Release(&view)
    return figures


cdef inline int64_t figure(const Figures* figures, Py_ssize_t i) noexcept:
    if figures.width == 1:
        return (<const uint8_t*>figures.data)[i]
    if figures.width == 2:
        return (<const uint16_t*>figures.data)[i]
    return (<const uint32_t*>figures.data)[i] if figures.width == 4 else (<const int64_t*>figures.data)[i]


def chunk_table(requests, Py_ssize_t first, Py_ssize_t end, offsets, sizes, codecs, value_counts):
    """Return the table of chunks that `Pages` takes, for the groups from `first` to `end` of a Parquet file.

    The arrays have a row for each of the file's groups. With NumPy, this was a quarter of a job's time under the GIL.
    """
    cdef Figures[4] tables = [figures_of(sizes), figures_of(codecs), figures_of(value_counts), figures_of(offsets)]
    cdef Search search = search_in(requests)
    cdef Py_ssize_t i, number
    cdef Py_ssize_t columns = tables[0].columns
    for number in range(4):
        if not 0 <= first <= end <= tables[number].groups or tables[number].columns != columns:
            raise ValueError("tables of one width, which have these groups")
    cdef bytes result = PyBytes_FromStringAndSize(NULL, (end - first) * columns * CHUNK_WORDS * sizeof(int64_t))
    cdef int64_t* chunk = <int64_t*><char*>result
    for i in range(first * columns, end * columns):
        for number in range(4):
            chunk[1 + number] = figure(&tables[number], i)
        chunk[0] = place_of_next(&search, chunk[4], chunk[1])
        chunk += CHUNK_WORDS
    return result
