cimport cython
from libc.stdint cimport int64_t

cdef extern from *:
    int __builtin_clzll(unsigned long long) nogil

cdef enum:
    SUB_BITS = 6
    BUCKETS = 2560  # up to 2^45 ns, which is nine hours


@cython.final
cdef class Histogram:
    cdef int64_t[BUCKETS] buckets
    cdef readonly int64_t count, total_ns, least_ns, most_ns

    cdef inline void record(self, int64_t ns) noexcept nogil:
        cdef int shift = max(0, 63 - SUB_BITS - __builtin_clzll(ns | 1))
        self.buckets[min((<int64_t>shift << SUB_BITS) + (ns >> shift), <int64_t>BUCKETS - 1)] += 1
        self.least_ns = min(self.least_ns, ns) if self.count else ns
        self.most_ns = max(self.most_ns, ns)
        self.count += 1
        self.total_ns += ns
