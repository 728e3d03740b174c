cimport cython
from libc.stdint cimport int64_t, uint8_t

from dlio._native.buffers cimport Block, Pool
from dlio._native.ranges cimport RequestRules


cdef struct Window:
    void* plan  # the PlannedWindows that it is one of
    Window* next
    int64_t first_sample, end_sample
    int64_t first_job, end_job
    int64_t first_ended, end_ended  # rows of the table of ended files
    int64_t serial, batches, held_bytes
    int64_t buffer_bytes  # of the buffer that its samples are delivered in
    # The rest changes as it is read.
    Block block
    uint8_t* buffer  # the block's start, which stays valid once an array has taken over the block
    int64_t unstarted_jobs, unfinished_jobs, sample_bytes, ready_ns
    bint failed


cdef struct Job:
    Window* window
    int64_t first_request, end_request
    int64_t first_piece, end_piece
    int64_t first_sample, end_sample
    Block scratch  # where its requests are read to, unless the samples stay where they are read
    int64_t scratch_bytes
    bint started
    Job* next  # among those that wait to be decoded


@cython.final
cdef class PlannedWindows:
    cdef Window* windows
    cdef Job* jobs
    cdef readonly int64_t window_count
    cdef int64_t job_count
    cdef int64_t[:, ::1] samples, pieces, requests, delivered
    cdef const int64_t[::1] places
    cdef const int64_t[:, ::1] ended
    cdef object sample_table, piece_table, request_table, place_array, delivered_table
    cdef list arrays
    cdef dict failures
    cdef Pool pool, job_pool
    cdef int64_t block, most_batches, largest_scratch_bytes
    cdef bint in_place, reordered

    cdef bint lay_out(self, RequestRules rules, bint copies, int64_t resized_bytes) noexcept nogil
    cdef int64_t place_copies(self, const Window* window) noexcept nogil
    cdef void take_buffer(self, Window* window, int core) noexcept nogil
    cdef Job* take_job(self, Window* window, int64_t part, int64_t parts) noexcept nogil
    cdef void use_scratch(self, Job* job, int core) noexcept nogil
    cdef int64_t deliver(self, const Job* job) noexcept nogil
    cdef buffer_of(self, Window* window)
    cdef tuple arrays_of(self, Job* job)
