"""Sample order: a keyed permutation, the interleaving of files, and a shuffle buffer's choices."""

import numpy as np

cimport cython
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from dlio._native.buffers cimport new_table
from dlio._native.prng cimport draw

cdef extern from "feistel.h" nogil:
    void feistel_prepare()
    void feistel_round(uint64_t* half, const uint64_t* other, size_t count, uint64_t key, uint64_t mask)

feistel_prepare()

cdef enum:
    # The columns of a run that is being read.
    RUN_FILE = 0
    FIRST = 1
    END = 2
    NUMBER = 3  # among the runs of the window that is being taken, or -1
    RUN_WIDTH = 4

    ROUNDS = 6
    BLOCK = 256  # values that go through the network together


cdef struct Network:
    uint64_t[ROUNDS] keys
    uint64_t low_mask, high_mask
    int low_bits


cdef void encrypt(const Network* network, int64_t* values, const Py_ssize_t* places, Py_ssize_t count) noexcept nogil:
    # A value's rounds wait for each other, so each round is done for all values before the next.
    cdef uint64_t[BLOCK] high, low
    cdef Py_ssize_t i, turn
    for i in range(count):
        high[i] = <uint64_t>values[places[i]] >> network.low_bits
        low[i] = values[places[i]] & network.low_mask
    for turn in range(0, ROUNDS, 2):
        feistel_round(high, low, count, network.keys[turn], network.high_mask)
        feistel_round(low, high, count, network.keys[turn + 1], network.low_mask)
    for i in range(count):
        values[places[i]] = high[i] << network.low_bits | low[i]


def permute(const int64_t[:] positions, uint64_t size, uint64_t key):
    """Map positions in range(size) through a keyed permutation of that range, in constant memory.

    A Feistel network permutes the next power of two. A value of `size` or more goes through it again until it is in
    range, which is known as cycle walking.
    """
    result = np.array(positions, np.int64)
    cdef int64_t[::1] values = result
    cdef int bits = 4  # with fewer bits, the network reaches too few of the permutations of a small range
    cdef Py_ssize_t i, turn, block, first, count, outside
    cdef Py_ssize_t[BLOCK] walking
    cdef Network network
    while (<uint64_t>1 << bits) < size:
        bits += 1
    network.low_bits = bits // 2
    network.low_mask = (<uint64_t>1 << network.low_bits) - 1
    network.high_mask = (<uint64_t>1 << (bits - network.low_bits)) - 1
    for turn in range(ROUNDS):
        network.keys[turn] = draw(key, turn)
    if values.shape[0] and result.view(np.uint64).max() >= size:
        raise ValueError(f"position {result[result.view(np.uint64).argmax()]} is outside range({size})")
    with nogil:
        for block in range((values.shape[0] + BLOCK - 1) // BLOCK):
            first = block * BLOCK
            count = min(values.shape[0] - first, <Py_ssize_t>BLOCK)
            for i in range(count):
                walking[i] = first + i
            while count:
                encrypt(&network, &values[0], walking, count)
                outside = 0
                for i in range(count):
                    walking[outside] = walking[i]
                    outside += <uint64_t>values[walking[i]] >= size
                count = outside
    return result


@cython.final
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
        self.active = np.empty((width, RUN_WIDTH), np.int64)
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
        self.active[place, NUMBER] = -1
        self.next_waiting += 1

    cdef inline int64_t next_id(self, int64_t* ended) except -1 nogil:
        # Return the next id of the run whose turn it is. If that ends the run, `ended` is its file, and otherwise -1.
        cdef Py_ssize_t place, column
        cdef int64_t* run = &self.active[self.turn, 0]
        cdef int64_t found = run[FIRST]
        run[FIRST] += 1
        ended[0] = run[RUN_FILE] if run[FIRST] == run[END] else -1
        if ended[0] < 0:
            self.turn += 1
        elif self.refill():
            self.start(self.turn)
            self.turn += 1
        else:
            self.width -= 1
            for place in range(self.turn, self.width):
                for column in range(RUN_WIDTH):
                    self.active[place, column] = self.active[place + 1, column]
        if self.turn >= self.width:
            self.turn = 0
        return found

    cdef int64_t plain_rounds(self) noexcept nogil:
        # Return how many ids every run can give before one of them ends.
        cdef int64_t rounds = INT64_MAX if self.width else 0
        cdef Py_ssize_t i
        for i in range(self.width):
            rounds = min(rounds, self.active[i, END] - self.active[i, FIRST] - 1)
        return rounds

    cdef int64_t take_rounds(self, int64_t most, int64_t* ids) noexcept nogil:
        # Take up to `most` ids, in whole rounds in which no run ends. Return how many.
        cdef Py_ssize_t width = self.width
        cdef int64_t rounds = min(self.plain_rounds(), most // (width or 1))
        cdef int64_t i, row, first
        for i in range(width):
            first = self.active[(self.turn + i) % width, FIRST]
            self.active[(self.turn + i) % width, FIRST] += rounds
            for row in range(rounds):
                ids[row * width + i] = first + row
        return rounds * width

    def take(self, Py_ssize_t count):
        """Return the next `count` ids, or all that are left, and the files whose last sample is among them."""
        ids_array = np.empty(count, np.int64)
        ended_array = np.empty(count, np.int64)
        cdef int64_t[::1] ids = ids_array
        cdef int64_t[::1] ended = ended_array
        cdef Py_ssize_t taken = 0
        cdef Py_ssize_t endings = 0
        with nogil:
            if count:
                taken = self.take_rounds(count, &ids[0])
            while taken < count and self.width:
                ids[taken] = self.next_id(&ended[endings])
                endings += ended[endings] >= 0
                taken += 1
        return ids_array[:taken], ended_array[:endings]

    cdef add_progression(self, Py_ssize_t turn, int64_t count, int64_t place, list runs, list progressions):
        # Enter the next `count` ids of one run, which take every `width`th place.
        cdef int64_t* run = &self.active[turn, 0]
        if run[NUMBER] < 0:
            run[NUMBER] = len(runs)
            runs.append([run[RUN_FILE], run[FIRST], 0])
        runs[run[NUMBER]][2] = run[FIRST] + count
        progressions.append((run[NUMBER], run[FIRST], count, place, self.width))

    def take_runs(self, int64_t count):
        """Do as `take`, but describe the ids and do not list them. Long runs then cost next to nothing.

        Return the runs as [file, first id, end id], the ids' places as progressions of (number of the run, first id,
        count, first place, step), and the files that end.
        """
        cdef list runs = []
        cdef list progressions = []
        cdef list ended_files = []
        cdef int64_t size, own, ended, i
        cdef int64_t taken = 0
        for i in range(self.width):
            self.active[i, NUMBER] = -1
        while taken < count and self.width:
            size = min(min(self.plain_rounds(), count) * self.width, count - taken)
            for i in range(min(self.width, size)):
                own = (size - i + self.width - 1) // self.width
                self.add_progression((self.turn + i) % self.width, own, taken + i, runs, progressions)
                self.active[(self.turn + i) % self.width, FIRST] += own
            self.turn = (self.turn + size) % self.width
            taken += size
            for _ in range(min(self.width, count - taken)):  # In this round, some run ends.
                self.add_progression(self.turn, 1, taken, runs, progressions)
                self.next_id(&ended)
                taken += 1
                if ended >= 0:
                    ended_files.append(ended)
        return runs, progressions, ended_files

    cdef bint take_plain_window(self, int64_t size, int64_t* ids, int64_t* places) noexcept nogil:
        # Take a window in which no run ends, with no bookkeeping for each id. Return False if a run might end.
        cdef Py_ssize_t width = self.width
        cdef Py_ssize_t i, row, count
        cdef int64_t* run
        if not 0 < width <= size or self.plain_rounds() <= size // width:
            return False
        for i in range(width):
            run = &self.active[(self.turn + i) % width, 0]
            count = (size - i + width - 1) // width
            for row in range(count):
                ids[row] = run[FIRST] + row
                places[row] = i + row * width
            run[FIRST] += count
            ids += count
            places += count
        self.turn = (self.turn + size) % width
        return True

    def take_windows(self, const int64_t[::1] bounds):
        """Take the ids of several windows, which lie between `bounds` that begin with 0.

        Return the ids in the order of reading, which within a window is run by run; each id's place in its window; and
        a table of (window, file) for the files that end.
        """
        cdef Py_ssize_t count = bounds[bounds.shape[0] - 1]
        taken = new_table(2, count)
        ended_array = new_table(count, 2)
        cdef int64_t[:, ::1] out = taken
        cdef int64_t[:, ::1] ended = ended_array
        cdef Py_ssize_t window, i, size, runs, row
        cdef int64_t longest = 0
        for window in range(bounds.shape[0] - 1):
            longest = max(longest, bounds[window + 1] - bounds[window])
        cdef int64_t[:, ::1] turns = np.empty((longest, 2), np.int64)  # each id, and the number of its run
        cdef int64_t[::1] starts = np.empty(longest + 1, np.int64)  # first a count for each run, then its next row
        cdef int64_t* run
        cdef Py_ssize_t endings = 0
        with nogil:
            for window in range(bounds.shape[0] - 1):
                size = bounds[window + 1] - bounds[window]
                if self.take_plain_window(size, &out[0, bounds[window]], &out[1, bounds[window]]):
                    continue
                runs = 0
                for i in range(self.width):
                    self.active[i, NUMBER] = -1
                for i in range(size):
                    if not self.width:
                        with gil:
                            raise ValueError("the runs have too few ids")
                    run = &self.active[self.turn, 0]
                    if run[NUMBER] < 0:
                        run[NUMBER] = runs
                        runs += 1
                        starts[runs] = 0
                    starts[run[NUMBER] + 1] += 1
                    turns[i, 1] = run[NUMBER]
                    turns[i, 0] = self.next_id(&ended[endings, 1])
                    ended[endings, 0] = window
                    endings += ended[endings, 1] >= 0
                starts[0] = bounds[window]
                for i in range(runs):
                    starts[i + 1] += starts[i]
                for i in range(size):
                    row = starts[turns[i, 1]]
                    starts[turns[i, 1]] += 1
                    out[0, row] = turns[i, 0]
                    out[1, row] = i
        return taken[0], taken[1], ended_array[:endings].copy()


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
