"""Sample order: a keyed permutation, the interleaving of files, and a shuffle buffer's choices."""

import numpy as np

from libc.stdint cimport int64_t, uint64_t

from dlio._native.prng cimport draw, mix


def permute(const int64_t[:] positions, uint64_t size, uint64_t key):
    """Map positions in range(size) through a keyed permutation of that range, in constant memory.

    A Feistel network permutes the next power of two. A value of `size` or more goes through it again until it is in
    range, which is known as cycle walking.
    """
    result = np.empty(positions.shape[0], np.int64)
    cdef int64_t[::1] out = result
    cdef int bits = 4  # with fewer bits, the network reaches too few of the permutations of a small range
    cdef Py_ssize_t i, turn
    cdef uint64_t value, high, low
    cdef uint64_t[6] keys
    cdef bint inside = True
    while (<uint64_t>1 << bits) < size:
        bits += 1
    cdef int low_bits = bits // 2
    cdef uint64_t low_mask = (<uint64_t>1 << low_bits) - 1
    cdef uint64_t high_mask = (<uint64_t>1 << (bits - low_bits)) - 1
    with nogil:
        for turn in range(6):
            keys[turn] = draw(key, turn)
        for i in range(out.shape[0]):
            value = positions[i]
            if value >= size:
                inside = False
                break
            while True:
                high = value >> low_bits
                low = value & low_mask
                for turn in range(0, 6, 2):
                    high = (high + mix(keys[turn] + low)) & high_mask
                    low = (low + mix(keys[turn + 1] + high)) & low_mask
                value = high << low_bits | low
                if value < size:
                    break
            out[i] = value
    if not inside:
        raise ValueError(f"position {positions[i]} is outside range({size})")
    return result


cdef class Interleaver:
    """Takes one sample from each of `width` runs of ids in turn. When a run ends, the next run takes its place.

    `runs` yields tables whose rows are (file, first id, end id). No run may be empty.
    """

    cdef object source
    cdef const int64_t[:, ::1] waiting
    cdef int64_t[:, ::1] active
    cdef Py_ssize_t next_waiting, width, turn

    def __init__(self, runs, Py_ssize_t width):
        self.source = iter(runs)
        self.waiting = np.empty((0, 3), np.int64)
        self.active = np.empty((width, 3), np.int64)
        while self.width < width and self.refill():
            self.start(self.width)
            self.width += 1

    cdef int refill(self) except -1 nogil:
        while self.next_waiting == self.waiting.shape[0]:
            with gil:
                table = next(self.source, None)
                if table is None:
                    return 0
                self.waiting = table
                self.next_waiting = 0
        return 1

    cdef void start(self, Py_ssize_t place) noexcept nogil:
        cdef int column
        for column in range(3):
            self.active[place, column] = self.waiting[self.next_waiting, column]
        self.next_waiting += 1

    def take(self, Py_ssize_t count):
        """Return the next `count` ids, or all that are left, and the files whose last sample is among them."""
        ids_array = np.empty(count, np.int64)
        ended_array = np.empty(count, np.int64)
        cdef int64_t[::1] ids = ids_array
        cdef int64_t[::1] ended = ended_array
        cdef Py_ssize_t place, column
        cdef Py_ssize_t taken = 0
        cdef Py_ssize_t endings = 0
        with nogil:
            while taken < count and self.width:
                if self.turn >= self.width:
                    self.turn = 0
                ids[taken] = self.active[self.turn, 1]
                taken += 1
                self.active[self.turn, 1] += 1
                if self.active[self.turn, 1] == self.active[self.turn, 2]:
                    ended[endings] = self.active[self.turn, 0]
                    endings += 1
                    if not self.refill():
                        self.width -= 1
                        for place in range(self.turn, self.width):
                            for column in range(3):
                                self.active[place, column] = self.active[place + 1, column]
                        continue
                    self.start(self.turn)
                self.turn += 1
        return ids_array[:taken], ended_array[:endings]


def exchange(int64_t[:, ::1] held, int64_t[:, ::1] samples, uint64_t key, uint64_t counter):
    """Swap each of `samples` in turn with a random row of the full shuffle buffer `held`."""
    cdef Py_ssize_t i, row, column
    if held.shape[0] == 0 or held.shape[1] != samples.shape[1]:
        raise ValueError("two tables of one width, the first not empty")
    with nogil:
        for i in range(samples.shape[0]):
            row = draw(key, counter + i) % <uint64_t>held.shape[0]
            for column in range(held.shape[1]):
                held[row, column], samples[i, column] = samples[i, column], held[row, column]
