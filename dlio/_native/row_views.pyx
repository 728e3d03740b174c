"""Makes the table of samples that are views of decoded rows."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t

from dlio._native.buffers cimport new_table
from dlio._native.rows cimport Rows
from dlio._native.tables cimport AT, BUFFER, FILE, ID, LENGTH, ROW, WIDTH

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void* address) nogil

cdef enum:
    PREFETCHED_SAMPLES = 32


def find_runs(const int64_t[::1] ids, Py_ssize_t most_open):
    """Find the runs of consecutive ids, of which up to `most_open` take turns.

    Return the first id and the end of each run, and the run of each id.
    """
    runs_array = new_table(ids.shape[0], 2)
    numbers_array = np.empty(ids.shape[0], np.int32)
    cdef int64_t[:, ::1] runs = runs_array
    cdef int32_t[::1] numbers = numbers_array
    cdef Py_ssize_t i, reach
    cdef Py_ssize_t lag = 1  # how far back the previous id of a run was last found
    cdef int32_t number
    cdef int32_t count = 0
    with nogil:
        for i in range(ids.shape[0]):
            if lag > i or ids[i - lag] + 1 != ids[i]:
                reach = min(i, most_open)
                lag = 1
                while lag <= reach and ids[i - lag] + 1 != ids[i]:
                    lag += 1
                if lag > reach:
                    lag = max(reach, 1)
                    runs[count, 0] = ids[i]
                    runs[count, 1] = ids[i] + 1
                    numbers[i] = count
                    count += 1
                    continue
            number = numbers[i - lag]
            numbers[i] = number
            runs[number, 1] = ids[i] + 1
    return runs_array[:count].tolist(), numbers_array


cdef struct Part:
    # Some rows of a file, as `point_at_rows` needs them.
    int64_t first_id, end_id, file, first_id_of_file, serial, stride
    const int64_t* bounds
    const int64_t* starts


cdef inline void describe_sample(int64_t* sample, const Part* part, int64_t sample_id) noexcept nogil:
    cdef int64_t row = sample_id - part.first_id
    cdef int64_t offset = part.bounds[row] if part.bounds else row * part.stride
    sample[FILE] = part.file
    sample[AT] = part.starts[row] if part.starts else offset
    sample[LENGTH] = part.bounds[row + 1] - offset if part.bounds else part.stride
    sample[ID] = sample_id
    sample[ROW] = sample_id - part.first_id_of_file
    sample[BUFFER] = part.serial


def point_at_rows(const int64_t[::1] ids, const int32_t[::1] numbers, list runs not None):
    """Return the table of some samples, each of which is a view of a row. `numbers` has the run of each id.

    Each of `runs` lists the parts that hold its ids, in order, as (rows, first id, file, the file's first id, serial).
    """
    cdef Py_ssize_t i
    cdef Py_ssize_t count = 0
    cdef Py_ssize_t run_count = len(runs)
    cdef Py_ssize_t most = sum(map(len, runs)) + run_count  # An empty part ends those of each run.
    cdef uint8_t[::1] room = np.zeros(most * sizeof(Part) + run_count * sizeof(Part*), np.uint8)
    cdef Part* parts = <Part*>&room[0]
    cdef Part** current = <Part**>(parts + most)
    cdef Part* part
    cdef Rows rows
    cdef bint found = True
    if ids.shape[0] != numbers.shape[0]:
        raise ValueError("a run for each id")
    table = new_table(ids.shape[0], WIDTH)
    cdef int64_t[:, ::1] samples = table
    for i, run in enumerate(runs):
        current[i] = &parts[count]
        for rows, first_id, file, first_id_of_file, serial in run:
            end_id = first_id + rows.count
            parts[count] = Part(first_id, end_id, file, first_id_of_file, serial, rows.stride, NULL, NULL)
            if rows.bounds is not None:
                parts[count].bounds = &rows.bounds[0]
            if rows.starts is not None:
                parts[count].starts = &rows.starts[0]
            count += 1
        count += 1
    with nogil:
        for i in range(ids.shape[0]):
            found = 0 <= numbers[i] < run_count
            if not found:
                break
            part = current[numbers[i]]
            while part.end_id and ids[i] >= part.end_id:
                part += 1
                current[numbers[i]] = part
            found = part.first_id <= ids[i] < part.end_id
            if not found:
                break
            prefetch(&samples[i, 0] + PREFETCHED_SAMPLES * WIDTH)
            describe_sample(&samples[i, 0], part, ids[i])
    if not found:
        raise ValueError(f"no part holds sample {ids[i]}")
    return table


cdef class ViewTable:
    """Stands for the table that `point_at_rows` would make, and makes only the slices that are asked for.

    The table takes longer to write than narrow rows take to read, and a step that is emulated never looks at it.
    `id_runs` has the first id and the end of each run.
    """

    cdef object ids, numbers
    cdef list runs
    cdef readonly int64_t sample_bytes

    def __init__(self, ids, numbers, list runs not None, list id_runs not None):
        cdef Rows rows
        cdef int64_t first_id, end_id, first_id_of_part, first_row, end_row
        self.ids = ids
        self.numbers = numbers
        self.runs = runs
        for run, (first_id, end_id) in zip(runs, id_runs, strict=True):
            for part in run:
                rows = part[0]
                first_id_of_part = part[1]
                first_row = min(max(first_id - first_id_of_part, <int64_t>0), rows.count)
                end_row = min(max(end_id - first_id_of_part, <int64_t>0), rows.count)
                self.sample_bytes += rows.offset_of(end_row) - rows.offset_of(first_row)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, slice rows):
        return point_at_rows(self.ids[rows], self.numbers[rows], self.runs)
