"""Turns the pieces that a format needs into the requests that an engine reads, and splits those among threads."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t

from dlio._native.buffers cimport new_table
from dlio._native.tables cimport (
    AT, BUFFER, FILE, FLAGS, ID, LEAD, LENGTH, OFFSET, ONCE, PADDED, PIECE, ROW, SAMPLE, WIDTH,
)

cdef enum:
    ALIGNMENT = 64
    FEW_REQUESTS_A_THREAD = 3  # In a stream's window with no more than this, each request is a job of its own.


def samples_of(const int64_t[:] ids, int64_t count_each):
    """Return the table of these samples, where every file has `count_each`."""
    result = new_table(ids.shape[0], WIDTH)
    cdef int64_t[:, ::1] samples = result
    cdef Py_ssize_t i
    cdef int64_t file = 0
    cdef int64_t first = 0
    if count_each <= 0 < ids.shape[0]:
        raise IndexError("the files have no samples")
    with nogil:
        for i in range(ids.shape[0]):
            if not first <= ids[i] < first + count_each:
                file = ids[i] // count_each
                first = file * count_each
            samples[i, FILE] = file
            samples[i, AT] = 0
            samples[i, LENGTH] = 0
            samples[i, ID] = ids[i]
            samples[i, ROW] = ids[i] - first
            samples[i, BUFFER] = 0
    return result


def even_pieces(const int64_t[:, ::1] samples, const int64_t[:] starts, const int64_t[:] strides):
    """Return a piece for each sample, where a file's samples are of one size and lie end to end."""
    result = new_table(samples.shape[0], WIDTH)
    cdef int64_t[:, ::1] pieces = result
    cdef Py_ssize_t i
    cdef int64_t file = 0
    cdef bint exists = True
    with nogil:
        for i in range(samples.shape[0]):
            file = samples[i, FILE]
            exists = 0 <= file < min(starts.shape[0], strides.shape[0])
            if not exists:
                break
            pieces[i, FILE] = file
            pieces[i, AT] = 0
            pieces[i, LENGTH] = strides[file]
            pieces[i, OFFSET] = starts[file] + samples[i, ROW] * strides[file]
            pieces[i, SAMPLE] = i
            pieces[i, LEAD] = 0
    if not exists:
        raise IndexError(f"there is no file {file}")
    return result


@cython.final
cdef class RequestRules:
    """How a window's pieces become requests, and those the jobs of so many `threads`.

    A piece joins the previous request if it follows within `widest_gap` and the two span at most `longest`. A file of
    one sample becomes one request for the whole file, unless `file_bytes` is None. If `block` is not 0, requests are
    PADDED to whole blocks, and the buffer must start on a block boundary.
    """

    def __init__(
        self, const int64_t[:] counts not None, const int64_t[:] file_bytes, *, int64_t longest, int64_t widest_gap,
        int64_t block, int64_t threads, bint streams,
    ):
        self.counts = counts
        self.file_bytes = file_bytes
        self.sized = file_bytes is not None
        self.longest = longest
        self.widest_gap = widest_gap
        self.block = block
        self.threads = threads
        self.streams = streams

    cdef int64_t cover(
        self, const int64_t* samples, int64_t* pieces, int64_t first, int64_t end, int64_t* requests, int64_t* used
    ) noexcept nogil:
        # Cover the pieces from `first` to `end`, and place them in a buffer of which they use `used` bytes. Return the
        # number of requests, or -1 if a piece is not a range of a file.
        cdef int64_t* request = NULL
        cdef int64_t* piece
        cdef int64_t i, file, offset, stop, row, lead, gap
        cdef int64_t block = self.block
        cdef int64_t made = 0
        cdef int64_t first_row = 0
        cdef int64_t size = 0
        cdef bint whole, is_near, joins
        for i in range(first, end):
            piece = pieces + i * WIDTH
            file = piece[FILE]
            offset = piece[OFFSET]
            if not 0 <= file < self.counts.shape[0] or piece[LENGTH] < 0:
                return -1
            row = samples[piece[SAMPLE] * WIDTH + ROW]
            stop = offset + piece[LENGTH]
            whole = self.sized and self.counts[file] == 1
            joins = False
            if request:
                # In shuffled order each of these is as often true as false, so none of them is a branch of its own.
                gap = offset - request[OFFSET] - request[LENGTH]
                is_near = <bint>(gap >= 0) & (gap <= self.widest_gap) & (stop - request[OFFSET] <= self.longest)
                joins = <bint>(request[FILE] == file) & (whole | is_near)
            if not joins:
                request = requests + made * WIDTH
                made += 1
                request[FILE] = file
                request[PIECE] = i
                first_row = row
                request[OFFSET] = 0 if whole else offset
                request[LENGTH] = self.file_bytes[file] if whole else 0
                # Align the data that follows a header, so that it can be viewed as any type.
                lead = offset - request[OFFSET] + piece[LEAD]
                request[AT] = size + (-(size + lead) & (ALIGNMENT - 1) if lead else 0)
                if block:
                    request[AT] = size + (request[OFFSET] & (block - 1))
            request[LENGTH] = max(request[LENGTH], stop - request[OFFSET])
            request[FLAGS] = ONCE * (first_row == 0 and row == self.counts[file] - 1) + PADDED * (block != 0)
            piece[AT] = request[AT] + offset - request[OFFSET]
            size = request[AT] + request[LENGTH]
            if block:
                size += -size & (block - 1)
        used[0] = size
        return made

    cdef int64_t most_jobs(self, int64_t requests) noexcept nogil:
        # Where a stream's files end together, equal bytes would put all their short last requests in one job. The
        # windows behind would then wait for it, fill the queue, and leave the storage idle.
        if self.streams and 1 < self.threads < requests <= FEW_REQUESTS_A_THREAD * self.threads:
            return requests
        return min(self.threads, requests)

    cdef int64_t most_jobs_of_any(self) noexcept nogil:
        return self.threads * (FEW_REQUESTS_A_THREAD if self.streams else 1)

    cdef int64_t cut(self, const int64_t* pieces, const int64_t* requests, int64_t count, Cut* cuts) noexcept nogil:
        # Split one or more requests into up to `most_jobs` runs of about equal bytes, and return how many. No sample is
        # split.
        cdef const int64_t* request = requests + (count - 1) * WIDTH
        cdef double total = request[AT] + request[LENGTH]
        cdef int64_t jobs = self.most_jobs(count)
        cdef int64_t made = 1
        cdef int64_t i, sample
        cuts[0] = Cut(0, requests[PIECE], pieces[requests[PIECE] * WIDTH + SAMPLE])
        for i in range(1, count):
            if made == jobs:
                break
            request = requests + i * WIDTH
            if jobs > self.threads or (request[AT] + request[LENGTH] / 2.0) * self.threads >= total * made:
                sample = pieces[request[PIECE] * WIDTH + SAMPLE]
                if sample != pieces[(request[PIECE] - 1) * WIDTH + SAMPLE]:
                    cuts[made] = Cut(i, request[PIECE], sample)
                    made += 1
        return made

    def to_requests(self, const int64_t[:, ::1] samples, int64_t[:, ::1] pieces):
        """Cover a window's pieces with requests, and place both in a buffer. Return the requests, and its size."""
        result = np.empty((pieces.shape[0], WIDTH), np.int64)
        cdef int64_t[:, ::1] requests = result
        cdef int64_t made, used
        with nogil:
            made = self.cover(&samples[0, 0], &pieces[0, 0], 0, pieces.shape[0], &requests[0, 0], &used)
        if made < 0:
            raise ValueError("a piece is not a range of a file")
        return result[:made], used

    def to_jobs(self, const int64_t[:, ::1] pieces, const int64_t[:, ::1] requests, Py_ssize_t samples):
        """Return the (request, piece, sample) at which each job starts, and finally those at which the last ends."""
        cdef int64_t count = requests.shape[0]
        result = np.zeros((self.most_jobs(count), 3), np.int64)
        cdef int64_t[:, ::1] cuts = result
        cdef int64_t made = self.cut(&pieces[0, 0], &requests[0, 0], count, <Cut*>&cuts[0, 0]) if count else 0
        return [*result[:made].tolist(), [count, pieces.shape[0], samples]]
