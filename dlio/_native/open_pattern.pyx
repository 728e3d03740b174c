"""The further opens and small reads with which a `Reader` imitates a real loader."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t
from posix.unistd cimport close

from dlio._native.atomics cimport shared_add


@cython.final
cdef class OpenPattern:
    """How a real loader opens its files, and the small reads that come with an open. It lasts for all epochs.

    The arguments are `reader` keys. `streams` tells whether the access is `stream`.
    """

    def __init__(
        self, int64_t files, double opens_per_file, header_reads, leading_reads, *, bint keeps_open, bint streams
    ):
        self.streams = streams
        self.opens_per_file = opens_per_file
        self.header_reads = np.array(header_reads, np.int64)
        self.leading_reads = np.array(leading_reads, np.int64)
        self.keeps_open = keeps_open
        self.epoch = -1
        self.requests = np.zeros(files, np.int64)
        self.kept = np.zeros(files if keeps_open else 0, np.int32)

    cdef bint opens_again(self, int64_t file) noexcept nogil:
        # Count a request, and return whether the file is due another open after the one for this request. A fraction
        # of an open is carried from file to file, and from epoch to epoch.
        cdef int64_t turn = self.epoch * self.requests.shape[0] + file
        cdef int64_t due = <int64_t>((turn + 1) * self.opens_per_file) - <int64_t>(turn * self.opens_per_file)
        return shared_add(&self.requests[file], 1) < due

    def close(self):
        """Close the files that were kept open."""
        kept = np.asarray(self.kept)
        for entry in kept[kept > 0]:
            close(entry - 1)
        kept[:] = 0
