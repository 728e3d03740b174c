"""Waits that release the GIL and end on time."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

cdef enum:
    SLICE_NS = 50000000  # how long Ctrl-C may go unnoticed
    LEAST_MARGIN_NS = 20000
    MOST_MARGIN_NS = 500000


@cython.final
cdef class Waiter:
    """Lets time pass, by spinning (`busy`) or by sleeping until shortly before the end and spinning the rest.

    How late a sleep ends depends on the kernel and the machine, so the margin for spinning adapts to what is observed.
    """

    cdef bint busy
    cdef int64_t margin_ns
    cdef double usual_seconds
    cdef object check

    def __init__(self, bint busy, double usual_seconds=0, check=None):
        """`usual_seconds` is the time of a `step`. A long wait calls `check` about every 50 ms."""
        self.busy = busy
        self.margin_ns = 100000
        self.usual_seconds = usual_seconds
        self.check = check

    cdef int64_t pass_until(self, int64_t until, bint last) noexcept nogil:
        cdef int64_t now = now_ns()
        cdef int64_t wake = until - (self.margin_ns if last else 0)
        if not self.busy and now < wake:
            while now < wake:
                nap_until(wake)
                now = now_ns()
            # A sleep that overran widens the margin by the overrun, and any other narrows it by 1 us. The margin
            # settles where the mean overrun is about 1 us.
            if last:
                self.margin_ns += max(<int64_t>9000, min(now - until, <int64_t>100000)) if now > until else -1000
                self.margin_ns = max(<int64_t>LEAST_MARGIN_NS, min(self.margin_ns, <int64_t>MOST_MARGIN_NS))
        elif not self.busy:
            self.margin_ns = max(<int64_t>LEAST_MARGIN_NS, self.margin_ns - 100)
        while now < until:
            now = now_ns()
        return now

    def step(self, batches):
        """Wait for `usual_seconds`, and return that time. Whatever the wait overran does not count as compute."""
        self.pass_for(self.usual_seconds)
        return self.usual_seconds

    def wait(self, double seconds):
        """Pass `seconds` and return the seconds that really passed."""
        return self.pass_for(seconds)

    cdef double pass_for(self, double seconds) except -1:
        if seconds <= 0:
            return 0.0
        cdef int64_t start = now_ns()
        cdef int64_t now = start
        cdef int64_t end = start + <int64_t>(seconds * 1e9)
        while end - now > 2 * SLICE_NS:
            with nogil:
                self.pass_until(now + SLICE_NS, False)
            PyErr_CheckSignals()
            if self.check is not None:
                self.check()
            now = now_ns()
        with nogil:
            now = self.pass_until(end, True)
        return (now - start) * 1e-9
