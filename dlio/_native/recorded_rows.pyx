"""Goes through the rows that `recorder/log.c` writes. A job waits for this at its end, and NumPy took twice as long."""

cimport cython
from libc.stdint cimport INT64_MAX, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

import numpy as np

ROW_BYTES = 48
LONGEST_NAME_ROWS = 200

# These are `enum op` of recorder/recorder.h.
cdef enum:
    OPEN = 0
    READ = 2
    WRITE = 3
    STAT = 6
    FSTAT = 7
    RENAME = 11
    TRUNCATE = 13
    EPOCH = 17
    WAIT = 18
    OPS = 20
    NAME = 128
    SIZE = 130
    PROGRAM = 131
    RANK = 132

cdef enum:
    UNKNOWN = -1
    FIRST_TEXT_BYTES = 32
    TEXT_BYTES = 44
    LONGEST_NAME_BYTES = 8192

cdef packed struct Row:
    int64_t start_ns
    int64_t duration_ns
    uint64_t file
    int64_t offset
    int64_t requested
    int32_t result
    uint32_t tag

cdef packed struct NameRow:
    uint64_t file
    uint16_t length
    uint16_t shared
    char[FIRST_TEXT_BYTES] text
    uint32_t tag

cdef packed struct File:
    uint64_t hash
    int64_t size
    int64_t bytes_read
    int32_t flags
    uint32_t ops

FILE = np.dtype([("hash", "u8"), ("size", "i8"), ("bytes_read", "i8"), ("flags", "i4"), ("ops", "u4")])


@cython.final
cdef class RowTally:
    """The files that a recording's rows name, in the order in which they turn up, and what was done to each.

    A file's `ops` has a bit for each kind of call that succeeded on it. Its name is None until its row is seen.
    """

    cdef readonly list names
    cdef readonly set programs  # the files that were run
    cdef readonly list renames  # pairs of files
    cdef readonly int64_t events
    cdef readonly bint has_batches
    cdef object table
    cdef File[::1] files
    cdef int32_t[::1] slots  # a hash table of places in `files`, with linear probing, at most half full
    cdef char[LONGEST_NAME_BYTES + TEXT_BYTES] name  # the last one in the rows so far
    cdef Py_ssize_t name_length

    def __init__(self):
        self.names = []
        self.programs = set()
        self.renames = []
        self.table = np.zeros(0, FILE)
        self.grow(256)

    cdef void grow(self, Py_ssize_t capacity):
        cdef Py_ssize_t file
        self.table = np.concatenate([self.table, np.zeros(capacity - len(self.table), FILE)])
        self.files = self.table
        self.slots = np.full(2 * capacity, UNKNOWN, np.int32)
        for file in range(len(self.names)):
            self.slots[self.slot_of(self.files[file].hash)] = file

    cdef inline Py_ssize_t slot_of(self, uint64_t hash) noexcept:
        cdef Py_ssize_t mask = self.slots.shape[0] - 1
        cdef Py_ssize_t slot = hash & mask
        while self.slots[slot] != UNKNOWN and self.files[self.slots[slot]].hash != hash:
            slot = (slot + 1) & mask
        return slot

    cdef inline int32_t add_file(self, uint64_t hash) except -2:
        cdef Py_ssize_t slot = self.slot_of(hash)
        cdef int32_t file = self.slots[slot]
        if file == UNKNOWN:
            file = len(self.names)
            self.slots[slot] = file
            self.files[file] = File(hash, UNKNOWN, 0, 0, 0)
            self.names.append(None)
            if file + 1 == self.files.shape[0]:
                self.grow(2 * self.files.shape[0])
        return file

    cdef inline int32_t named_file(self, uint64_t hash):
        cdef int32_t file = self.slots[self.slot_of(hash)]
        return UNKNOWN if file == UNKNOWN or self.names[file] is None else file

    cdef void add_name(self, const NameRow *row, Py_ssize_t rows_left):
        cdef int32_t file = self.add_file(row.file)
        cdef Py_ssize_t room = row.shared + FIRST_TEXT_BYTES + (rows_left - 1) * TEXT_BYTES
        cdef Py_ssize_t done = row.shared + FIRST_TEXT_BYTES
        cdef const NameRow *text_row = row + 1
        self.name_length = min(self.name_length, <Py_ssize_t>row.shared)
        if self.name_length < row.shared or not row.shared <= row.length <= min(room, <Py_ssize_t>LONGEST_NAME_BYTES):
            return
        memcpy(self.name + row.shared, row.text, FIRST_TEXT_BYTES)
        while done < row.length:
            memcpy(self.name + done, text_row, TEXT_BYTES)
            text_row += 1
            done += TEXT_BYTES
        self.name_length = row.length
        if self.names[file] is None:
            self.names[file] = self.name[:row.length]

    def columns(self):
        """Return the files as an array of `FILE`."""
        return self.table[:len(self.names)]

    def survey(self, const uint8_t[::1] data not None, Py_ssize_t count):
        """Take in the first `count` rows. Those after them serve only to finish a name. A log's rows come in order.

        Return the earliest start of an event, the threads' ids, the bytes read, and a rank if one was stated.
        """
        cdef Py_ssize_t total = data.shape[0] // sizeof(Row)
        cdef const Row *row
        cdef File *entry
        cdef Py_ssize_t place
        cdef int64_t first_ns = INT64_MAX
        cdef int64_t bytes_read = 0
        cdef int64_t tid = UNKNOWN
        cdef int32_t file
        cdef uint8_t op
        tids = set()
        rank = None
        for place in range(min(count, total)):
            row = <const Row *>&data[0] + place
            op = row.tag & 0xff
            if op < OPS:
                self.events += 1
                self.has_batches |= op == WAIT
                first_ns = min(first_ns, row.start_ns)
                if row.tag >> 8 != tid:
                    tid = row.tag >> 8
                    tids.add(tid)
            elif op == RANK:
                rank = row.offset
            elif op == NAME:
                self.add_name(<const NameRow *>row, total - place)
            if not (op < EPOCH or op == SIZE or op == PROGRAM):
                continue
            file = self.add_file(row.file)
            entry = &self.files[file]
            if op == PROGRAM:
                self.programs.add(file)
            elif row.result >= 0:
                if op < OPS:
                    entry.ops |= 1 << op
                if op == READ:
                    entry.bytes_read += row.result
                    bytes_read += row.result
                elif op == WRITE and 0 <= row.offset < INT64_MAX - row.result:
                    entry.size = max(entry.size, row.offset + row.result)
                elif op == SIZE or op == STAT or op == FSTAT or op == TRUNCATE:
                    entry.size = max(entry.size, row.offset)
                elif op == OPEN:
                    entry.flags |= <int32_t>row.requested
                elif op == RENAME:
                    self.renames.append((file, self.add_file(<uint64_t>row.offset)))
        return first_ns, tids, bytes_read, rank

    def fill(self, const uint8_t[::1] data not None, int64_t shift_ns, dict threads not None, events):
        """Write the events among some rows into the columns of `events`, and return their number.

        `threads` numbers the threads' ids. An event is left out if its thread or its file's name is not known.
        """
        cdef int64_t[::1] start_ns = events.start_ns
        cdef int64_t[::1] duration_ns = events.duration_ns
        cdef uint8_t[::1] ops = events.op
        cdef int32_t[::1] thread_column = events.thread
        cdef int32_t[::1] file_column = events.file
        cdef int64_t[::1] offsets = events.offset
        cdef int64_t[::1] requested = events.requested
        cdef int32_t[::1] results = events.result
        cdef Py_ssize_t total = data.shape[0] // sizeof(Row)
        cdef Py_ssize_t count = 0
        cdef Py_ssize_t place
        cdef const Row *row
        cdef int64_t tid = UNKNOWN
        cdef int64_t offset
        cdef int32_t thread = UNKNOWN
        cdef int32_t file
        cdef uint8_t op
        if min(map(len, vars(events).values())) < total:
            raise ValueError("the columns are too short")
        for place in range(total):
            row = <const Row *>&data[0] + place
            op = row.tag & 0xff
            if op >= OPS:
                continue
            if row.tag >> 8 != tid:
                tid = row.tag >> 8
                thread = threads.get(tid, UNKNOWN)
            file = self.named_file(row.file) if op < EPOCH else UNKNOWN
            offset = self.named_file(<uint64_t>row.offset) if op == RENAME else row.offset
            if thread == UNKNOWN or (op < EPOCH and file == UNKNOWN) or (op == RENAME and offset == UNKNOWN):
                continue
            start_ns[count] = <uint64_t>row.start_ns + <uint64_t>shift_ns
            duration_ns[count] = max(row.duration_ns, <int64_t>0)
            ops[count] = op
            thread_column[count] = thread
            file_column[count] = file
            offsets[count] = offset
            requested[count] = row.requested
            results[count] = row.result
            count += 1
        return count
