"""Covers the ranges of a file that some row groups need with requests, and finds the ranges in their buffer."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t

from dlio._native.parquet_pages cimport Chunk
from dlio._native.rows cimport Piece, bytes_of
from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, PIECE, WIDTH

cdef int64_t BEYOND_ANY_FILE = 1LL << 61


cdef struct Table:
    # A table of unsigned integers of any width, with a row for each group. It is valid while its array lives.
    const uint8_t* data
    Py_ssize_t width, groups, columns, group_stride, column_stride


cdef Table table_of(array, const Table* like) except *:
    cdef Py_buffer view
    cdef Table table = Table(NULL, 0, 0, 0, 0, 0)
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    if view.ndim == 2 and view.itemsize in (1, 2, 4, 8):
        table = Table(
            <uint8_t*>view.buf, view.itemsize, view.shape[0], view.shape[1], view.strides[0], view.strides[1]
        )
    PyBuffer_Release(&view)
    if not table.width or (like and (like.groups != table.groups or like.columns != table.columns)):
        raise ValueError("tables of integers, which have one shape")
    return table


cdef inline int64_t entry(const Table* table, Py_ssize_t group, Py_ssize_t column) noexcept:
    cdef const uint8_t* at = table.data + group * table.group_stride + column * table.column_stride
    if table.width == 1:
        return at[0]
    if table.width == 2:
        return (<const uint16_t*>at)[0]
    return (<const uint32_t*>at)[0] if table.width == 4 else (<const int64_t*>at)[0]


def covering(int64_t file, int64_t first_group, offset_table, size_table, int64_t widest_gap=0):
    """Return requests for some ranges, to lie end to end in a buffer. The arrays have a row for each group.

    No request serves two groups, and each has its group's number as its PIECE.
    """
    cdef Py_ssize_t group, i
    cdef Py_ssize_t count = 0
    cdef int64_t used = 0
    cdef int64_t* request = NULL
    cdef int64_t offset, size
    cdef Table offsets = table_of(offset_table, NULL)
    cdef Table sizes = table_of(size_table, &offsets)
    result = np.empty((offsets.groups * offsets.columns, WIDTH), np.int64)
    cdef int64_t* requests = <int64_t*>bytes_of(result, True).data
    for group in range(offsets.groups):
        for i in range(offsets.columns):
            offset = entry(&offsets, group, i)
            size = entry(&sizes, group, i)
            if not (0 <= offset < BEYOND_ANY_FILE and 0 <= size < BEYOND_ANY_FILE - used):
                raise ValueError(f"no file has {size} bytes at offset {offset}")
            if not i or not 0 <= offset - request[OFFSET] - request[LENGTH] <= widest_gap:
                request = requests + count * WIDTH
                count += 1
                request[FILE] = file
                request[AT] = used
                request[OFFSET] = offset
                request[PIECE] = first_group + group
                request[FLAGS] = 0
            request[LENGTH] = offset + size - request[OFFSET]
            used = request[AT] + request[LENGTH]
    return result[:count]


cdef struct Search:
    # How far the ranges so far have come in their requests.
    const int64_t* request
    const int64_t* end
    int64_t covered  # the bytes of the current request that earlier ranges reach


cdef Search search_in(requests) except *:
    cdef Piece rows = bytes_of(requests, False)
    cdef const int64_t* first = <const int64_t*>rows.data
    return Search(first, first + rows.size // (WIDTH * sizeof(int64_t)) * WIDTH, 0)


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


def places_of(requests, offset_table, size_table):
    """Return where in the buffer each of the ranges lies that `covering` made the requests for."""
    cdef Py_ssize_t group, i
    cdef Search search = search_in(requests)
    cdef Table offsets = table_of(offset_table, NULL)
    cdef Table sizes = table_of(size_table, &offsets)
    result = np.empty((offsets.groups, offsets.columns), np.int64)
    cdef int64_t[:, ::1] places = result
    for group in range(offsets.groups):
        for i in range(offsets.columns):
            places[group, i] = place_of_next(&search, entry(&offsets, group, i), entry(&sizes, group, i))
    return result


def chunk_table(requests, Py_ssize_t first, Py_ssize_t end, offset_table, size_table, codec_table, value_table):
    """Return the table of chunks that `Pages` takes, for the groups from `first` to `end` of a Parquet file.

    The tables have a row for each of the file's groups. With NumPy, this was a quarter of a job's time under the GIL.
    """
    cdef Py_ssize_t group, i
    cdef Search search = search_in(requests)
    cdef Table offsets = table_of(offset_table, NULL)
    cdef Table sizes = table_of(size_table, &offsets)
    cdef Table codecs = table_of(codec_table, &offsets)
    cdef Table values = table_of(value_table, &offsets)
    if not 0 <= first <= end <= offsets.groups:
        raise ValueError("the tables do not have these groups")
    cdef bytes result = PyBytes_FromStringAndSize(NULL, (end - first) * offsets.columns * sizeof(Chunk))
    cdef Chunk* chunk = <Chunk*><char*>result
    for group in range(first, end):
        for i in range(offsets.columns):
            chunk.offset = entry(&offsets, group, i)
            chunk.size = entry(&sizes, group, i)
            chunk.codec = entry(&codecs, group, i)
            chunk.values = entry(&values, group, i)
            chunk.at = place_of_next(&search, chunk.offset, chunk.size)
            chunk += 1
    return result
