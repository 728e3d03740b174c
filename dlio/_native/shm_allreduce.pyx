"""An allreduce of two maxima among the ranks of one host, through shared memory. MPI's takes several times as long."""

cimport cython
from libc.stdint cimport int64_t, uint8_t

from dlio._native.atomics cimport shared_load, shared_store
from dlio._native.clock cimport now_ns

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    SLOT = 128  # bytes for each rank, so that no two ranks share a cache line
    SPIN_NS = 3000  # how long to spin before yielding the core

SLOT_BYTES = SLOT


cdef struct Slot:
    int64_t votes
    # Indexed by the round's parity. Two entries suffice, since no rank gets two rounds ahead of one still reading.
    double[2] failed
    double[2] figure


@cython.final
cdef class ShmAllreduce:
    """One rank's end of the allreduce. `memory` is shared, and begins as SLOT_BYTES of zeros for each rank.

    In each round a rank contributes with `cast` and polls with `count`. `failed` and `figure` then hold the maxima.
    """

    cdef uint8_t[::1] memory
    cdef Py_ssize_t rank, size, counted
    cdef readonly int64_t votes
    cdef readonly double failed, figure

    def __init__(self, uint8_t[::1] memory, Py_ssize_t rank, Py_ssize_t size):
        if not 0 <= rank < size <= memory.shape[0] // SLOT:
            raise ValueError("no room for these ranks")
        self.memory = memory
        self.rank = rank
        self.size = size

    def cast(self, double failed, double figure):
        cdef Slot* slot = <Slot*>&self.memory[SLOT * self.rank]
        self.votes += 1
        self.counted = 0
        self.failed = failed
        self.figure = figure
        slot.failed[self.votes & 1] = failed
        slot.figure[self.votes & 1] = figure
        shared_store(&slot.votes, self.votes)

    cdef bint is_whole(self) noexcept nogil:
        cdef Slot* slot
        while self.counted < self.size:
            slot = <Slot*>&self.memory[SLOT * self.counted]
            if shared_load(&slot.votes) < self.votes:
                return False
            self.failed = max(self.failed, slot.failed[self.votes & 1])
            self.figure = max(self.figure, slot.figure[self.votes & 1])
            self.counted += 1
        return True

    def count(self, double seconds):
        """Poll for up to `seconds`, and return whether every rank has contributed to this round."""
        if self.is_whole():
            return True
        cdef int64_t start = now_ns()
        cdef int64_t waited = 0
        with nogil:
            while not self.is_whole() and waited < seconds * 1e9:
                if waited > SPIN_NS:
                    sched_yield()
                waited = now_ns() - start
        return self.counted == self.size
