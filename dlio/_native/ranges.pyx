"""Turns the pieces that a format needs into the requests that an engine reads, and splits those among threads."""

import numpy as np

from libc.stdint cimport int64_t

from dlio._native.tables cimport AT, FILE, FLAGS, LEAD, LENGTH, OFFSET, ONCE, PADDED, PIECE, ROW, SAMPLE, WIDTH

cdef enum:
    ALIGNMENT = 64


def even_pieces(const int64_t[:, ::1] samples, const int64_t[:] starts, const int64_t[:] strides):
    """Return a piece for each sample, where a file's samples are of one size and lie end to end."""
    result = np.empty((samples.shape[0], WIDTH), np.int64)
    cdef int64_t[:, ::1] pieces = result
    cdef Py_ssize_t i
    cdef int64_t file
    for i in range(samples.shape[0]):
        file = samples[i, FILE]
        if not 0 <= file < min(starts.shape[0], strides.shape[0]):
            raise IndexError(f"there is no file {file}")
        pieces[i, FILE] = file
        pieces[i, AT] = 0
        pieces[i, LENGTH] = strides[file]
        pieces[i, OFFSET] = starts[file] + samples[i, ROW] * strides[file]
        pieces[i, SAMPLE] = i
        pieces[i, LEAD] = 0
    return result


def point_at_data(int64_t[:, ::1] samples, const int64_t[:, ::1] pieces):
    """Give each sample the place and length of its one piece, less the piece's header."""
    cdef Py_ssize_t i
    if samples.shape[0] != pieces.shape[0]:
        raise ValueError("a piece for each sample")
    for i in range(samples.shape[0]):
        samples[i, AT] = pieces[i, AT] + pieces[i, LEAD]
        samples[i, LENGTH] = pieces[i, LENGTH] - pieces[i, LEAD]


def to_requests(
    const int64_t[:, ::1] samples, int64_t[:, ::1] pieces, const int64_t[:] counts, const int64_t[:] file_bytes,
    int64_t longest, int64_t widest_gap, int64_t block,
):
    """Cover `pieces` with requests, and place both in a buffer. Return the requests, and the buffer's size.

    A piece joins the previous request if it follows within `widest_gap` and the two span at most `longest`. A file of
    one sample becomes one request for the whole file, unless `file_bytes` is None. If `block` is not 0, requests are
    PADDED to whole blocks, and the buffer must start on a block boundary.
    """
    result = np.empty((pieces.shape[0], WIDTH), np.int64)
    cdef int64_t[:, ::1] requests = result
    cdef int64_t* request = NULL
    cdef Py_ssize_t i
    cdef Py_ssize_t made = 0
    cdef int64_t file, offset, end, row, lead
    cdef int64_t first_row = 0
    cdef int64_t used = 0
    cdef bint whole
    cdef bint sized = file_bytes is not None
    with nogil:
        for i in range(pieces.shape[0]):
            file = pieces[i, FILE]
            offset = pieces[i, OFFSET]
            row = samples[pieces[i, SAMPLE], ROW]
            end = offset + pieces[i, LENGTH]
            whole = sized and counts[file] == 1
            if not (
                request and request[FILE] == file and (
                    whole or (
                        0 <= offset - request[OFFSET] - request[LENGTH] <= widest_gap
                        and end - request[OFFSET] <= longest
                    )
                )
            ):
                request = &requests[made, 0]
                made += 1
                request[FILE] = file
                request[PIECE] = i
                first_row = row
                request[OFFSET] = 0 if whole else offset
                request[LENGTH] = file_bytes[file] if whole else 0
                # Align the data that follows a header, so that it can be viewed as any type.
                lead = offset - request[OFFSET] + pieces[i, LEAD]
                request[AT] = used + (-(used + lead) & (ALIGNMENT - 1) if lead else 0)
                if block:
                    request[AT] = used + (request[OFFSET] & (block - 1))
            request[LENGTH] = max(request[LENGTH], end - request[OFFSET])
            request[FLAGS] = ONCE * (first_row == 0 and row == counts[file] - 1) + PADDED * (block != 0)
            pieces[i, AT] = request[AT] + offset - request[OFFSET]
            used = request[AT] + request[LENGTH]
            if block:
                used += -used & (block - 1)
    return result[:made], used


def to_jobs(const int64_t[:, ::1] pieces, const int64_t[:, ::1] requests, Py_ssize_t samples, Py_ssize_t jobs):
    """Split requests into at most `jobs` runs of about equal bytes. No sample is split.

    Return the (request, piece, sample) at which each run starts, and finally those at which the last one ends.
    """
    cuts = [(0, 0, 0)]
    cdef Py_ssize_t i, piece
    cdef Py_ssize_t count = requests.shape[0]
    cdef Py_ssize_t made = 1
    cdef double total = requests[count - 1, AT] + requests[count - 1, LENGTH] if count else 0
    for i in range(1, count):
        piece = requests[i, PIECE]
        if (
            made < jobs and requests[i, AT] + requests[i, LENGTH] / 2.0 >= total * made / jobs
            and pieces[piece, SAMPLE] != pieces[piece - 1, SAMPLE]
        ):
            cuts.append((i, piece, pieces[piece, SAMPLE]))
            made += 1
    cuts.append((count, pieces.shape[0], samples))
    return cuts
