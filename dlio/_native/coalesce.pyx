"""Kernels for collective reads: merge many ranks' ranges into few large reads, and move the bytes to each rank."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memmove

from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, PIECE, WIDTH

cdef enum:
    # The columns of a table of moves. The third is LENGTH.
    SOURCE = 0
    TARGET = 1


cdef int by_place(const void* first, const void* second) noexcept nogil:
    cdef const int64_t* a = <const int64_t*>first
    cdef const int64_t* b = <const int64_t*>second
    cdef int column = OFFSET if a[FILE] == b[FILE] else FILE
    return (a[column] > b[column]) - (a[column] < b[column])


def merge(int64_t[:, ::1] wanted, int64_t widest_gap, int64_t longest):
    """Sort the requests `wanted` in place, and return the reads that cover them.

    A read crosses gaps of up to `widest_gap`, and grows past `longest` only for a request that overlaps it. Its PIECE
    is the first request that it covers. Its AT is that request's if all of its requests lie end to end in both the file
    and the buffer, so that it can be read in place. Otherwise AT is -1.
    """
    result = np.empty((wanted.shape[0], WIDTH), np.int64)
    cdef int64_t[:, ::1] reads = result
    cdef int64_t* read = NULL
    cdef int64_t end, gap
    cdef Py_ssize_t i
    cdef Py_ssize_t made = 0
    if wanted.shape[1] != WIDTH:
        raise ValueError("not a table of requests")
    with nogil:
        qsort(&wanted[0, 0], wanted.shape[0], WIDTH * sizeof(int64_t), by_place)
        for i in range(wanted.shape[0]):
            end = wanted[i, OFFSET] + wanted[i, LENGTH]
            if read and read[FILE] == wanted[i, FILE]:
                gap = wanted[i, OFFSET] - read[OFFSET] - read[LENGTH]
                if gap < 0 or (gap <= widest_gap and end - read[OFFSET] <= longest):
                    if gap or read[AT] < 0 or wanted[i, AT] != read[AT] + read[LENGTH]:
                        read[AT] = -1
                    read[LENGTH] = max(read[LENGTH], end - read[OFFSET])
                    read[FLAGS] &= wanted[i, FLAGS]
                    continue
            read = &reads[made, 0]
            made += 1
            memcpy(read, &wanted[i, 0], WIDTH * sizeof(int64_t))
            read[PIECE] = i
    return result[:made]


def stage(const int64_t[:, ::1] wanted, int64_t[:, ::1] reads, Py_ssize_t first, Py_ssize_t end, int64_t at):
    """Give a staging place, from `at` on, to each of `reads[first:end]` that cannot be read in place.

    Return the moves that then copy their bytes to where `wanted` asks for them.
    """
    if not 0 <= first < end <= reads.shape[0]:
        raise ValueError("no such reads")
    cdef Py_ssize_t last = reads[end, PIECE] if end < reads.shape[0] else wanted.shape[0]
    result = np.empty((last - reads[first, PIECE], 3), np.int64)
    cdef int64_t[:, ::1] moves = result
    cdef Py_ssize_t read, i
    cdef Py_ssize_t made = 0
    with nogil:
        for read in range(first, end):
            if reads[read, AT] >= 0:
                continue
            reads[read, AT] = at
            for i in range(reads[read, PIECE], reads[read + 1, PIECE] if read + 1 < end else last):
                moves[made, SOURCE] = at + wanted[i, OFFSET] - reads[read, OFFSET]
                moves[made, TARGET] = wanted[i, AT]
                moves[made, LENGTH] = wanted[i, LENGTH]
                made += 1
            at += reads[read, LENGTH]
    return result[:made]


def move(const uint8_t[::1] source, uint8_t[::1] target, const int64_t[:, ::1] moves):
    """Copy each (source offset, target offset, length): to pack or unpack a send buffer, or within one buffer."""
    cdef Py_ssize_t i
    for i in range(moves.shape[0]):
        if not (
            moves[i, LENGTH] >= 0 and 0 <= moves[i, SOURCE] <= source.shape[0] - moves[i, LENGTH]
            and 0 <= moves[i, TARGET] <= target.shape[0] - moves[i, LENGTH]
        ):
            raise ValueError(f"move {i} does not fit")
    with nogil:
        for i in range(moves.shape[0]):
            if &target[moves[i, TARGET]] != &source[moves[i, SOURCE]]:
                memmove(&target[moves[i, TARGET]], &source[moves[i, SOURCE]], moves[i, LENGTH])
