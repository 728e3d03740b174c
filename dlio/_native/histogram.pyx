"""A log-linear histogram of durations that merges without loss."""

cimport cython
from libc.stdint cimport int64_t

CELLS = BUCKETS + 1  # of a histogram as an array: its buckets, and then the sum of its durations


@cython.final
cdef class Histogram:
    """A histogram of durations, for one thread to record into. The count, mean and maximum are exact.

    Each power of two has 64 buckets, so a bucket is at most 1/64 of its lower edge wide, and its middle is within 1/128
    (0.8%) of every value in it.
    """

    def add(self, double seconds):
        """Record one duration."""
        self.record(<int64_t>(max(seconds, 0.0) * 1e9 + 0.5))

    def add_all(self, const int64_t[::1] durations_ns not None):
        """Record many durations."""
        cdef Py_ssize_t i
        for i in range(durations_ns.shape[0]):
            self.record(max(durations_ns[i], <int64_t>0))

    def merge(self, Histogram other not None):
        """Add everything that `other` recorded."""
        cdef int i
        if not other.count:
            return
        for i in range(BUCKETS):
            self.buckets[i] += other.buckets[i]
        self.least_ns = min(self.least_ns, other.least_ns) if self.count else other.least_ns
        self.most_ns = max(self.most_ns, other.most_ns)
        self.count += other.count
        self.total_ns += other.total_ns

    def add_to(self, int64_t[::1] cells):
        """Add this histogram to an array of `CELLS`. Its own thread may be recording meanwhile."""
        cdef int i
        if cells.shape[0] != BUCKETS + 1:
            raise ValueError("not the cells of a histogram")
        for i in range(BUCKETS):
            cells[i] += self.buckets[i]
        cells[<int>BUCKETS] += self.total_ns

    @staticmethod
    def of_cells(const int64_t[::1] cells):
        """Return the histogram of such an array, or of a difference of two. Its extremes are those of its buckets."""
        cdef Histogram made = Histogram()
        cdef int i, shift
        cdef int64_t low
        if cells.shape[0] != BUCKETS + 1:
            raise ValueError("not the cells of a histogram")
        for i in range(BUCKETS):
            if cells[i] > 0:
                shift = max(0, (i >> SUB_BITS) - 1)
                low = (i - (<int64_t>shift << SUB_BITS)) << shift
                made.least_ns = made.least_ns if made.count else low
                made.most_ns = low + ((<int64_t>1 << shift) >> 1)
                made.buckets[i] = cells[i]
                made.count += cells[i]
        made.total_ns = cells[<int>BUCKETS]
        return made

    def quantile(self, double share):
        """Return the least duration, in seconds, that `share` of the durations do not exceed."""
        cdef int64_t middle
        cdef int64_t seen = 0
        cdef int i, shift
        if not self.count:
            raise ValueError("nothing was recorded")
        for i in range(BUCKETS):
            seen += self.buckets[i]
            if seen and seen >= share * self.count:
                break
        shift = max(0, (i >> SUB_BITS) - 1)
        middle = ((i - (<int64_t>shift << SUB_BITS)) << shift) + ((<int64_t>1 << shift) >> 1)
        return max(self.least_ns, min(middle, self.most_ns)) * 1e-9

    def bins(self):
        """Return [lower edge, upper edge, count] for each quarter of a power of two that has any, in seconds."""
        cdef int first, i, shift
        cdef int width = 1 << (SUB_BITS - 2)
        cdef int64_t count, low
        found = []
        for first in range(0, BUCKETS, width):
            count = 0
            for i in range(first, first + width):
                count += self.buckets[i]
            if count:
                shift = max(0, (first >> SUB_BITS) - 1)
                low = first - (<int64_t>shift << SUB_BITS)
                found.append([(low << shift) / 1e9, ((low + width) << shift) / 1e9, count])
        return found

    def __reduce__(self):
        used = {i: self.buckets[i] for i in range(BUCKETS) if self.buckets[i]}
        return Histogram, (), (used, self.count, self.total_ns, self.least_ns, self.most_ns)

    def __setstate__(self, state):
        used, self.count, self.total_ns, self.least_ns, self.most_ns = state
        for i, count in used.items():
            self.buckets[i] = count
