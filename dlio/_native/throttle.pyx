"""The latency and the limit on bandwidth that a workload adds to its storage."""

cimport cython
from libc.stdint cimport int64_t

from dlio._native.atomics cimport shared_load, shared_swap


@cython.final
cdef class Throttle:
    """Slows storage on purpose: each request takes `latency` longer, and all threads share one link of `bandwidth`."""

    def __init__(self, double latency, double bandwidth):
        self.latency_ns = <int64_t>(latency * 1e9)
        self.ns_per_byte = 1e9 / bandwidth if bandwidth else 0
        self.active = latency > 0 or bandwidth > 0

    cdef int64_t due_ns(self, int64_t began, int64_t took, int64_t length) noexcept nogil:
        cdef int64_t before
        cdef int64_t after = 0
        while self.ns_per_byte:
            before = shared_load(&self.link_free_ns)
            after = max(before, began + self.latency_ns) + <int64_t>(length * self.ns_per_byte)
            if shared_swap(&self.link_free_ns, before, after):
                break
        return max(after, began + took + self.latency_ns)

    def due(self, double began, double took, int64_t length):
        """Return when a request may end that started at `began` and really took `took`. Times are by time.monotonic."""
        return self.due_ns(<int64_t>(began * 1e9), <int64_t>(took * 1e9), length) * 1e-9
