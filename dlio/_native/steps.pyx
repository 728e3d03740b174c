"""The loop over steps. It is native because a step leaves the caches cold, and Python then costs 3% of a short one."""

from time import perf_counter

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT64_MAX, int64_t

from dlio._native.clock cimport now_ns
from dlio._native.histogram cimport Histogram
from dlio._native.spans cimport Track


cdef inline double time_on(clock) except? -1:
    return now_ns() * 1e-9 if clock is None else clock()


cdef class StepLoop:
    """Runs and times one rank's steps in one epoch.

    The `au_` times give AU: they cover only the counted steps that had a batch.
    """

    cdef readonly int64_t samples, empty_steps
    cdef readonly Histogram step_seconds
    cdef readonly double seconds, compute_seconds, stall_seconds, sync_seconds
    cdef readonly double late_seconds  # what steps took beyond the compute time that they reported
    cdef readonly double au_seconds, au_compute_seconds, first_stall_seconds
    cdef readonly double longest_stall_seconds  # the sum, over steps, of the longest stall of any rank
    cdef readonly double arrived_seconds  # the time into the epoch at which the latest step had its batches
    cdef public double began  # when the next step's time starts
    cdef public bint stopped  # `sync` may set this, and `run` then returns after that step

    cdef int64_t first_counted, end_counted

    def __init__(self):
        self.step_seconds = Histogram()
        self.first_counted = 1
        self.end_counted = INT64_MAX

    def count_only(self, int64_t first, int64_t end):
        """Count only the steps from `first` up to `end` towards AU. Steps are numbered from 0."""
        self.first_counted = first
        self.end_counted = end

    def run(
        self, epoch, int64_t accelerators, step, check, sync, bint reduces, clock, Track trace, int64_t most,
        double seconds,
    ):
        """Take up to `most` steps, or as many as begin within `seconds`, and return how many were taken.

        Each one waits for its batches, calls `step`, and then calls `sync` if there is one. A step that `reduces`
        gradients waits for the other ranks itself, and is taken even without a batch. `sync` then comes before it, or
        the other ranks' waits for data would count as this rank's compute time.
        """
        cdef list batches
        cdef list prefetched = epoch.prefetched
        cdef int64_t samples, count
        cdef int64_t taken = 0
        cdef int64_t left = epoch.batches - accelerators * self.step_seconds.count
        cdef double arrived, met, computed, stepped, ended, waited, longest
        cdef double until = self.began + seconds
        take = epoch.take
        if clock is perf_counter:  # That is the same clock, and calling it is a fifth of a step that takes no time.
            clock = None
        while taken < most and self.began < until and not self.stopped:
            batches = []
            samples = 0
            count = max(<int64_t>0, min(accelerators, left))
            longest = 0
            for _ in range(count):
                batch = prefetched.pop() if prefetched else take(check)
                if batch is not None:  # An epoch ends early if damaged samples were skipped.
                    batches.append(batch)
                    samples += batch._count
            batch = None
            count = len(batches)
            left -= count
            met = time_on(clock)
            arrived = met
            if reduces:
                longest = sync(arrived - self.began)
                met = time_on(clock)
            computed = step(batches) if count or reduces else 0
            ended = time_on(clock)
            stepped = ended
            try:
                if sync is not None and not reduces:
                    longest = sync(arrived - self.began)
            finally:  # record the step even if `sync` ends the run
                if sync is not None:
                    ended = time_on(clock)
                waited = met - arrived + ended - (stepped if count else met)
                self.add(samples, computed, arrived - self.began, longest, waited, ended - self.began)
            if trace is not None:
                trace.step(self.began, arrived, met, stepped, ended)
            self.began = ended
            taken += 1
            PyErr_CheckSignals()
        return taken

    def add_counts(self, StepLoop other not None):
        """Add the counts of another epoch."""
        self.samples += other.samples
        self.empty_steps += other.empty_steps
        self.step_seconds.merge(other.step_seconds)
        self.seconds += other.seconds
        self.compute_seconds += other.compute_seconds
        self.stall_seconds += other.stall_seconds
        self.sync_seconds += other.sync_seconds
        self.late_seconds += other.late_seconds
        self.au_seconds += other.au_seconds
        self.au_compute_seconds += other.au_compute_seconds
        self.first_stall_seconds += other.first_stall_seconds
        self.longest_stall_seconds += other.longest_stall_seconds

    def count_step(self, double compute, double stall, double seconds, int64_t samples=1):
        """Count a step that was not taken by `run`: one of a recorded job, or one awaited in an event loop."""
        self.add(samples, compute, stall, 0, 0, seconds)
        self.began += seconds

    cdef void add(self, int64_t samples, double compute, double stall, double longest, double sync, double seconds):
        self.arrived_seconds = self.seconds + stall
        self.seconds += seconds
        self.stall_seconds += stall
        self.sync_seconds += sync
        self.longest_stall_seconds += max(longest, stall)
        if not samples:
            self.empty_steps += 1
            return
        if self.first_counted <= self.step_seconds.count < self.end_counted:
            self.au_seconds += seconds
            self.au_compute_seconds += compute
        if not self.samples:
            self.first_stall_seconds = stall
        self.samples += samples
        self.compute_seconds += compute
        self.late_seconds += max(seconds - stall - sync - compute, 0)
        self.step_seconds.record(<int64_t>(compute * 1e9 + 0.5))
