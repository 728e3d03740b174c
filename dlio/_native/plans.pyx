"""What a `ReaderPool` needs of the windows that it reads. `pipeline/stages.py` has the terms."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from dlio._native.decoding cimport Decoding


@cython.no_gc_clear
cdef class Plan:
    """Consecutive windows, with their jobs and requests. A subclass says where those are read to, and decodes them."""

    cdef allocate(self, int64_t window_count, int64_t most_jobs, const int64_t[:, ::1] ended):
        # Make the list of windows. `ended` has rows of (window, file), for the files to close after each.
        cdef Window* window
        cdef int64_t number
        cdef int64_t row = 0
        self.ended = ended
        self.failures = {}
        self.windows = <Window*>calloc(window_count, sizeof(Window))
        self.jobs = <Job*>calloc(most_jobs, sizeof(Job))
        if not self.windows or not self.jobs:
            raise MemoryError
        self.window_count = window_count
        for number in range(window_count):
            window = &self.windows[number]
            window.plan = <void*>self
            window.next = window + 1 if number + 1 < window_count else NULL
            window.first_ended = row
            while row < ended.shape[0] and ended[row, 0] == number:
                row += 1
            window.end_ended = row

    def __dealloc__(self):
        cdef int64_t i
        for i in range(self.job_count):
            self.job_pool.give_back(&self.jobs[i].scratch)
        free(self.windows)
        free(self.jobs)

    cdef Job* take_job(self, Window* window, int64_t part, int64_t parts) noexcept nogil:
        # Return a job that has not started: the first from the start of that `part` of the window, going round.
        cdef int64_t count = window.end_job - window.first_job
        cdef int64_t number = part * count // parts
        while self.jobs[window.first_job + number].started:
            number = (number + 1) % count
        window.unstarted_jobs -= 1
        self.jobs[window.first_job + number].started = True
        return &self.jobs[window.first_job + number]

    # The pool calls the rest in this order. As they stand here, each job has a buffer of its own.

    cdef void take_buffer(self, Window* window, int core) noexcept nogil:
        pass

    cdef bint find_memory(self, Job* job, int core) noexcept nogil:
        # Return whether a job has its buffers.
        job.scratch = self.job_pool.lease(job.scratch_bytes, self.block, job.scratch_bytes, core)
        return job.scratch.start != NULL

    cdef void begin_decoding(self, const Job* job, Decoding* decoding) noexcept nogil:
        memset(decoding, 0, sizeof(Decoding))
        decoding.raw = job.scratch.start
        decoding.raw_bytes = job.scratch_bytes

    cdef raw_of(self, Job* job):
        # Return the buffer that a job is read into, as an array. Call this once.
        return self.job_pool.as_array(&job.scratch, job.scratch_bytes)

    cdef decode(self, Job* job, raw):
        raise NotImplementedError

    cdef int64_t deliver(self, const Job* job) noexcept nogil:
        # Note that a job is decoded. Return what it adds to its window's `sample_bytes`.
        return 0

    cdef tuple samples_of(self, Window* window):
        # Return a finished window's table, its buffers and its samples' bytes, and let go of them.
        raise NotImplementedError
