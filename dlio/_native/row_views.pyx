"""Makes the table of samples that are views of decoded rows."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t

from dlio._native.buffers cimport new_table
from dlio._native.rows cimport Rows
from dlio._native.tables cimport AT, BUFFER, FILE, ID, LENGTH, ROW, WIDTH

cdef enum:
    PLACES_AT_ONCE = 512  # All runs fill their places among so many before the next, which keeps those in the cache.


cdef struct Stretch:
    # Consecutive rows of one part, which take every `step`th place of a table.
    void* rows
    int64_t row, end_row
    int64_t place, step
    int64_t first_id, file, first_id_of_file, serial


cdef inline void describe(Stretch* stretch, Rows rows, int64_t* table, int64_t end_place) noexcept nogil:
    # Describe a stretch's next samples, as far as a place.
    cdef int64_t* sample
    cdef int64_t offset
    cdef Stretch own = stretch[0]
    while own.row < own.end_row and own.place < end_place:
        sample = table + own.place * WIDTH
        offset = rows.offset_of(own.row)
        sample[FILE] = own.file
        sample[AT] = rows.starts[own.row] if rows.starts else offset
        sample[LENGTH] = rows.offset_of(own.row + 1) - offset
        sample[ID] = own.first_id + own.row
        sample[ROW] = own.first_id + own.row - own.first_id_of_file
        sample[BUFFER] = own.serial
        own.row += 1
        own.place += own.step
    stretch[0] = own


cdef inline int64_t steps_to(int64_t place, int64_t first_place, int64_t step) noexcept:
    return (max(place - first_place, <int64_t>0) + step - 1) // step


@cython.final
cdef class ViewTable:
    """Stands for the table of a window's samples, each of which is a view of a row, and makes the slices asked for.

    The table takes longer to write than narrow rows take to read, and a step that is emulated never looks at it.

    `runs` and `progressions` are those of `Interleaver.take_runs`. `parts` lists, for each run, those that hold its
    ids, as (rows, first id, file, the file's first id, serial).
    """

    cdef list progressions, parts
    cdef int64_t count
    cdef readonly int64_t sample_bytes
    cdef readonly dict buffers  # by serial

    def __init__(self, list runs not None, list progressions not None, list parts not None):
        cdef Rows rows
        cdef int64_t first_id, end_id, first_id_of_part, first_row, end_row
        cdef Py_ssize_t number
        self.progressions = progressions
        self.parts = parts
        self.buffers = {}
        for number in range(len(runs)):
            _, first_id, end_id = runs[number]
            self.count += end_id - first_id
            for rows, first_id_of_part, _, _, serial in parts[number]:
                first_row = min(max(first_id - first_id_of_part, <int64_t>0), rows.count)
                end_row = min(max(end_id - first_id_of_part, <int64_t>0), rows.count)
                self.sample_bytes += rows.offset_of(end_row) - rows.offset_of(first_row)
                self.buffers[serial] = rows.data

    def __len__(self):
        return self.count

    cdef list stretches(self, int64_t start, int64_t stop):
        # Return the fields of the stretches that fill the places from `start` to `stop`.
        cdef Rows rows
        cdef list found = []
        cdef int64_t first_id, count, place, step, low, high, first_id_of_part, first, end
        cdef int64_t covered = 0
        for run, first_id, count, place, step in self.progressions:
            low = first_id + steps_to(start, place, step)
            high = first_id + min(count, steps_to(stop, place, step))
            for rows, first_id_of_part, file, first_id_of_file, serial in self.parts[run] if low < high else ():
                first = max(low, first_id_of_part)
                end = min(high, first_id_of_part + rows.count)
                if first < end:
                    covered += end - first
                    found.append((
                        <Py_ssize_t><void*>rows, first - first_id_of_part, end - first_id_of_part,
                        place + (first - first_id) * step - start, step,
                        first_id_of_part, file, first_id_of_file, serial,
                    ))
        if covered != stop - start:
            raise ValueError("the parts do not hold each sample once")
        return found

    def __getitem__(self, slice places not None):
        cdef int64_t start, stop, end_place, i
        start, stop, step = places.indices(self.count)
        if step != 1:
            raise ValueError("a slice of consecutive samples")
        if stop <= start:
            return new_table(0, WIDTH)
        table = new_table(stop - start, WIDTH)
        cdef int64_t[:, ::1] samples = table
        cdef int64_t[:, ::1] fields = np.array(self.stretches(start, stop), np.int64)
        cdef Stretch* stretches = <Stretch*>&fields[0, 0]
        cdef int64_t at_once = max(<int64_t>PLACES_AT_ONCE, 4 * fields.shape[0])
        end_place = 0
        with nogil:
            while end_place < stop - start:
                end_place = min(end_place + at_once, stop - start)
                for i in range(fields.shape[0]):
                    describe(&stretches[i], <Rows>stretches[i].rows, &samples[0, 0], end_place)
        return table
