"""Finds the row groups that a window's samples lie in, where those are wanted in their order.

The first window that needs a group has its job, and later ones have none. So the queue's depth is also how far ahead
the groups are read. In Python, this was a third of a Parquet epoch's time under the GIL.
"""

import numpy as np

cimport cython
from libc.stdint cimport int64_t

from dlio._native.rows cimport Rows, bytes_of
from dlio._native.tables cimport WIDTH

from dlio._native.row_views import ViewTable
from dlio._native.rows import interleaved


@cython.final
cdef class OpenFile:
    cdef object groups  # a GroupedFile
    cdef object number, first_id
    cdef tuple arrays  # It owns the two below.
    cdef const int64_t* first_rows
    cdef const int64_t* bounds
    cdef int64_t group_count, end_id

    def __cinit__(self, number, groups, first_id):
        self.number = number
        self.groups = groups
        self.first_id = first_id
        self.arrays = (np.ascontiguousarray(groups.first_rows, np.int64), np.ascontiguousarray(groups.bounds, np.int64))
        self.group_count = len(self.arrays[0]) - 1
        if self.group_count < 1 or len(self.arrays[1]) != self.group_count + 1:
            raise ValueError("a first row and a bound for each group, and for the end")
        self.first_rows = <const int64_t*>bytes_of(self.arrays[0], False).data
        self.bounds = <const int64_t*>bytes_of(self.arrays[1], False).data
        self.end_id = first_id + self.first_rows[self.group_count]

    cdef int64_t group_of(self, int64_t row) except -1:
        cdef int64_t middle
        cdef int64_t low = 0
        cdef int64_t high = self.group_count
        if not self.first_rows[0] <= row < self.first_rows[high]:
            raise ValueError(f"file {self.number} has no row {row}")
        while high - low > 1:
            middle = (low + high) // 2
            if self.first_rows[middle] <= row:
                low = middle
            else:
                high = middle
        return low


@cython.final
cdef class Span:
    """Neighbouring groups of a file, which one job reads and decodes."""

    cdef OpenFile file
    cdef int64_t first_group, end_group, first_id, end_id
    cdef double bytes_a_row
    cdef list parts  # as a `ViewTable` takes them
    cdef object serials, damage

    def keep(self, found):
        """Take the decoded rows, as a list of parts, or else the error that says why they are to be skipped."""
        cdef Rows rows
        cdef int64_t first_id = self.first_id
        if isinstance(found, Exception):
            self.damage = found
            found = [interleaved(self.end_id - first_id, [], 0, 1, lambda size: np.empty(size, np.uint8))]
        for rows in found:
            self.parts.append((rows, first_id, self.file.number, self.file.first_id, next(self.serials)))
            first_id += rows.count
        if first_id != self.end_id:
            raise ValueError(f"the groups gave {first_id - self.first_id} rows, and not {self.end_id - self.first_id}")


@cython.final
cdef class GroupWindow:
    """Once its `jobs` and those of all earlier windows are done, `finish` gives its samples."""

    cdef readonly int64_t held_bytes, samples
    cdef readonly list jobs
    cdef list runs, progressions
    cdef list spans  # those of each run
    cdef object on_damage
    cdef bint is_lazy

    def finish(self):
        """Return the table, the buffers and the samples' bytes."""
        cdef Span span
        cdef list own
        cdef list parts = []
        cdef Py_ssize_t number
        for number in range(len(self.runs)):
            own = []
            for span in self.spans[number]:
                own += span.parts
                if span.damage is not None:
                    _, first_id, end_id = self.runs[number]
                    self.on_damage(np.arange(max(first_id, span.first_id), min(end_id, span.end_id)), span.damage)
            parts.append(own)
        samples = ViewTable(self.runs, self.progressions, parts)
        return samples if self.is_lazy else samples[:], samples.buffers, samples.sample_bytes


@cython.final
cdef class SpanPlanner:
    """Plans the windows of one key in one epoch, from a `GroupedIndex`.

    `make_job(file, groups, keep)` returns a job, which is to give `keep` what it decodes. If there is an `on_damage`,
    each group is a job, and it is told the ids of damaged ones. If tables are `lazy`, they are `ViewTable`s.
    """

    cdef object index, make_job, on_damage, serials
    cdef int64_t jobs_a_window
    cdef bint lazy
    cdef dict latest  # the last span of each open file, by the id that is wanted next

    def __cinit__(self, index, make_job, on_damage, serials, *, int64_t jobs_a_window, bint lazy):
        self.index = index
        self.make_job = make_job
        self.on_damage = on_damage
        self.serials = serials
        self.jobs_a_window = max(jobs_a_window, <int64_t>1)
        self.lazy = lazy
        self.latest = {}

    def plan(self, list runs not None, list progressions not None):
        """Return the next window, from what `Interleaver.take_runs` says of it."""
        cdef GroupWindow window = GroupWindow.__new__(GroupWindow)
        cdef Span span
        cdef OpenFile file
        cdef list spans
        cdef int64_t next_id, end_id, taken
        cdef double held_bytes = 0
        window.runs = runs
        window.progressions = progressions
        window.on_damage = self.on_damage
        window.is_lazy = self.lazy
        window.jobs = []
        window.spans = []
        for _, next_id, end_id in runs:
            window.samples += end_id - next_id
        cdef int64_t span_rows = (window.samples + self.jobs_a_window - 1) // self.jobs_a_window
        for number, next_id, end_id in runs:
            spans = []
            span = self.latest.pop(next_id, None)
            file = self.open_file(number) if span is None else span.file
            while next_id < end_id:
                if span is None or next_id == span.end_id:
                    span = self.span_from(file, next_id, end_id, span_rows)
                    self.add_job(span, window.jobs)
                spans.append(span)
                taken = min(end_id, span.end_id) - next_id
                held_bytes += taken * span.bytes_a_row
                next_id += taken
            if end_id < file.end_id:
                self.latest[end_id] = span
            window.spans.append(spans)
        window.held_bytes = <int64_t>held_bytes + window.samples * WIDTH * sizeof(int64_t)
        return window

    cdef OpenFile open_file(self, number):
        return OpenFile(number, self.index.groups_of(number), self.index.first_ids(np.array([number])).item())

    cdef Span span_from(self, OpenFile file, int64_t first_id, int64_t end_id, int64_t rows):
        # Return the first groups of a file that hold a run of ids: about so many `rows`, or one to skip if damaged.
        cdef int64_t first_id_of_file = file.first_id
        cdef int64_t first = file.group_of(first_id - first_id_of_file)
        cdef int64_t end = first + 1
        rows -= (file.first_rows[end] - file.first_rows[first]) // 2  # This rounds to the nearest count of groups.
        if rows > 0 and self.on_damage is None:
            end = file.group_of(min(first_id + rows, end_id) - 1 - first_id_of_file) + 1
        cdef Span span = Span.__new__(Span)
        span.file = file
        span.first_group = first
        span.end_group = end
        span.first_id = first_id_of_file + file.first_rows[first]
        span.end_id = first_id_of_file + file.first_rows[end]
        span.bytes_a_row = <double>(file.bounds[end] - file.bounds[first]) / (span.end_id - span.first_id)
        span.parts = []
        span.serials = self.serials
        return span

    cdef add_job(self, Span span, list jobs):
        damage = span.file.groups.known_damage.get(span.first_group)
        if damage is None:
            jobs.append(self.make_job(span.file.groups, range(span.first_group, span.end_group), span.keep))
        else:
            span.keep(damage)
