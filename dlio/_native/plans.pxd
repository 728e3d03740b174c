from libc.stdint cimport int64_t, uint8_t

from dlio._native.buffers cimport Block, Pool
from dlio._native.decoding cimport Decoding


cdef struct Window:
    void* plan  # the Plan that it is one of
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
    bint is_idle  # It stands in a window that has nothing to read.
    Job* next  # among those that wait to be decoded


cdef class Plan:
    cdef Window* windows
    cdef Job* jobs
    cdef readonly int64_t window_count
    cdef int64_t job_count
    cdef int64_t[:, ::1] requests
    cdef object request_table
    cdef const int64_t[:, ::1] ended
    cdef dict failures
    cdef Pool job_pool
    cdef int64_t block

    cdef allocate(self, int64_t window_count, int64_t most_jobs, const int64_t[:, ::1] ended)
    cdef Job* take_job(self, Window* window, int64_t part, int64_t parts) noexcept nogil
    cdef void take_buffer(self, Window* window, int core) noexcept nogil
    cdef bint find_memory(self, Job* job, int core) noexcept nogil
    cdef void begin_decoding(self, const Job* job, Decoding* decoding) noexcept nogil
    cdef raw_of(self, Job* job)
    cdef decode(self, Job* job, raw)
    cdef int64_t deliver(self, const Job* job) noexcept nogil
    cdef tuple samples_of(self, Window* window)
