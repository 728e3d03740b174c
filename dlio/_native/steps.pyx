"""Counts steps. After a step the CPU's caches are cold, and the same sums in Python cost a percent of a short one."""

from libc.stdint cimport int64_t

from dlio._native.histogram cimport Histogram


cdef class Steps:
    """One rank's steps in one epoch. The `later_` times leave out the first step and the empty ones, as AU does."""

    cdef readonly int64_t samples, empty_steps
    cdef readonly Histogram step_seconds
    cdef readonly double seconds, compute_seconds, stall_seconds, sync_seconds
    cdef readonly double later_seconds, later_compute_seconds, first_stall_seconds
    cdef readonly double longest_stall_seconds  # the sum, over steps, of the longest stall of any rank

    def __init__(self):
        self.step_seconds = Histogram()

    def add(
        self, list batches, double seconds, double began, double arrived, double stepped, double ended, double longest
    ):
        """Count a step from its moments. It computed for `seconds`, and some rank stalled for `longest`."""
        self.seconds += ended - began
        self.stall_seconds += arrived - began
        self.sync_seconds += ended - stepped
        self.longest_stall_seconds += max(longest, arrived - began)
        if not batches:
            self.empty_steps += 1
            return
        if self.samples:
            self.later_seconds += ended - began
            self.later_compute_seconds += seconds
        else:
            self.first_stall_seconds = arrived - began
        for batch in batches:
            self.samples += len(batch._table)
        self.compute_seconds += seconds
        self.step_seconds.record(<int64_t>(seconds * 1e9 + 0.5))
