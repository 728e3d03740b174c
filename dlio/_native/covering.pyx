"""Covers the ranges of a file that some row groups need with requests, and finds the ranges in their buffer."""

import numpy as np

from libc.stdint cimport int64_t

from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, PIECE, WIDTH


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


def places_of(const int64_t[:, ::1] requests, const int64_t[:, :] offsets, const int64_t[:, :] sizes):
    """Return where in the buffer each of the ranges lies that `covering` made the requests for."""
    cdef Py_ssize_t group, i
    cdef Py_ssize_t number = 0
    cdef int64_t covered = 0  # the bytes of the current request that earlier ranges reach
    cdef int64_t within
    if offsets.shape[0] != sizes.shape[0] or offsets.shape[1] != sizes.shape[1] or requests.shape[1] != WIDTH:
        raise ValueError("a table of requests, and a size for each offset")
    result = np.empty((offsets.shape[0], offsets.shape[1]), np.int64)
    cdef int64_t[:, ::1] places = result
    for group in range(offsets.shape[0]):
        for i in range(offsets.shape[1]):
            # Ranges that overlap in the file get separate bytes, which a decoder may change.
            while number < requests.shape[0]:
                within = offsets[group, i] - requests[number, OFFSET]
                if covered <= within <= requests[number, LENGTH] - sizes[group, i]:
                    break
                number += 1
                covered = 0
            else:
                raise ValueError("the requests do not cover the ranges")
            places[group, i] = requests[number, AT] + within
            covered = within + sizes[group, i]
    return result
