"""Windows whose samples are views of row groups, as a `ReaderPool` reads them. `pipeline/stages.py` has the terms."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t

from dlio._native.buffers cimport Pool
from dlio._native.plans cimport Job, Plan, Window
from dlio._native.tables cimport WIDTH


@cython.final
@cython.no_gc_clear
cdef class PlannedGroups(Plan):
    """Takes `GroupWindow`s whose jobs are (requests, size, decode).

    A job is read into a buffer of that size from `pool`, which is given to its `decode`. A window has no job if earlier
    ones have read all of its groups. `ended` has rows of (window, file), for the files to close after each.
    """

    cdef list decodes, unfinished

    def __cinit__(
        self, list windows not None, const int64_t[:, ::1] ended not None, Pool pool not None, int64_t block,
        int64_t batch_size,
    ):
        cdef Window* window
        cdef Job* job
        cdef int64_t number
        cdef int64_t request_count = 0
        cdef list tables = [np.empty((0, WIDTH), np.int64)]
        if not windows:
            raise ValueError("a plan needs a window")
        self.job_pool = pool
        self.block = block
        self.decodes = []
        self.unfinished = list(windows)
        self.allocate(len(windows), sum([len(one.jobs) or 1 for one in windows]), ended)
        for number in range(self.window_count):
            window = &self.windows[number]
            window.held_bytes = windows[number].held_bytes
            window.batches = (windows[number].samples + batch_size - 1) // batch_size
            window.first_job = self.job_count
            for requests, size, decode in windows[number].jobs or [(tables[0], 0, None)]:
                job = &self.jobs[self.job_count]
                job.window = window
                job.is_idle = decode is None
                job.scratch_bytes = size
                job.first_request = request_count
                request_count += len(requests)
                job.end_request = request_count
                tables.append(requests)
                self.decodes.append(decode)
                self.job_count += 1
            window.end_job = self.job_count
            window.unstarted_jobs = window.end_job - window.first_job
            window.unfinished_jobs = window.unstarted_jobs
        self.request_table = np.concatenate(tables)
        self.requests = self.request_table

    cdef decode(self, Job* job, raw):
        decode = self.decodes[job - self.jobs]
        self.decodes[job - self.jobs] = None  # It would keep the rows for as long as the plan lives.
        decode(raw)

    cdef tuple samples_of(self, Window* window):
        finished = self.unfinished[window - self.windows]
        self.unfinished[window - self.windows] = None
        return finished.finish()
