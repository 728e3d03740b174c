"""Reads through io_uring: one thread, which never takes the GIL, keeps many requests in flight.

Each request in flight has a slot. Like a thread of the `pread` engine, a slot opens the file if necessary and then
makes the request's transfers one after another.
"""

import os

cimport cython
from libc.errno cimport EAGAIN, EINTR, ENAMETOOLONG, errno
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from posix.unistd cimport close, read, write

from dlio._native.atomics cimport shared_load, shared_store
from dlio._native.clock cimport now_ns
from dlio._native.meter cimport Meter
from dlio._native.paths cimport PATH_BYTES
from dlio._native.reads cimport BEING_OPENED, DONE, OPEN_FOR_ALL, OPEN_FOR_ONE, STOPPED, Move, Reader
from dlio._native.tables cimport FILE, FLAGS, ONCE, WIDTH
from dlio._native.throttle cimport LONGEST_NAP_NS

cdef extern from "<fcntl.h>":
    enum:
        AT_FDCWD

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC
        EFD_NONBLOCK
    int eventfd(unsigned int value, int flags)

cdef extern from "uring.h" nogil:
    enum:
        URING_TIMEOUT
        URING_OPENAT
        URING_READ
        URING_ABSOLUTE
    ctypedef struct uring:
        int fd
        uint32_t unsent
    ctypedef struct uring_answer:
        uint64_t tag
        int32_t result
    int uring_open(uring* ring, uint32_t depth)
    void uring_close(uring* ring)
    void uring_add(
        uring* ring, int operation, int fd, const void* address, uint32_t length, uint64_t offset, uint32_t options,
        uint64_t tag,
    )
    int uring_enter(uring* ring, int wait)
    bint uring_take(uring* ring, uring_answer* answer)

cdef enum:
    # The states of a slot.
    AWAIT_DESCRIPTOR = 0  # another slot is opening the file
    AWAIT_OPEN = 1
    AWAIT_READ = 2
    AWAIT_THROTTLE = 3
    RETRY_OPEN = 4  # the kernel refused the call for now, and a timer will repeat it
    RETRY_READ = 5

    MOST_TABLES = 1024  # tables of requests that are submitted and not yet collected
    SENT_AT_ONCE = 8  # sending more calls at once leaves the device idle while the kernel prepares them
    LOOK_AGAIN_NS = 20000  # how often to poll a file that another slot is opening
    TRY_AGAIN_NS = 1000000


cdef struct Table:
    const int64_t* requests
    uint8_t* buffer
    int64_t count, started, ended
    int32_t whole  # set by the ring's thread after all other fields, once the table is finished
    # The first of its requests that failed.
    int64_t culprit, moved
    int outcome
    bint opening


cdef struct Slot:
    Table* table
    const int64_t* request
    Move move
    int state, fd, claimed
    int64_t file, since_ns, due_ns, late_ns, got
    int64_t[2] alarm  # seconds and nanoseconds, as the kernel takes them
    char[PATH_BYTES] path


cdef void notify(int event_fd) noexcept nogil:
    cdef uint64_t one = 1
    while write(event_fd, &one, 8) < 0 and errno == EINTR:
        pass


@cython.final
cdef class Ring:
    """An io_uring and its slots.

    One thread runs `serve`. Another calls `submit`, and `collect` whenever `ready_fd` is readable.
    """

    cdef Reader reader
    cdef Meter meter
    cdef uring ring
    cdef Slot* slots
    cdef int* idle
    cdef int depth, idle_count, work_fd
    cdef readonly int ready_fd
    cdef uint64_t rung
    cdef Table[MOST_TABLES] tables  # indexed by ticket modulo MOST_TABLES
    cdef int64_t submitted, current
    cdef int32_t closing
    cdef dict held  # keeps each ticket's arrays alive while the kernel may use them

    def __cinit__(self, Reader reader not None, Meter meter not None, int depth):
        self.ring.fd = -1
        self.work_fd = -1
        self.ready_fd = -1
        self.reader = reader
        self.meter = meter
        self.depth = depth
        self.held = {}
        self.slots = <Slot*>calloc(depth, sizeof(Slot))
        self.idle = <int*>calloc(depth, sizeof(int))
        if not self.slots or not self.idle:
            raise MemoryError
        for i in range(depth):
            self.idle[i] = depth - 1 - i
        self.idle_count = depth
        cdef int failure = uring_open(&self.ring, depth + 1)
        if not failure:
            self.work_fd = eventfd(0, EFD_CLOEXEC)
            self.ready_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
            failure = errno if min(self.work_fd, self.ready_fd) < 0 else 0
        if failure:
            raise OSError(failure, os.strerror(failure))

    def __dealloc__(self):
        self.release()
        for i in range(self.depth if self.slots else 0):
            free(self.slots[i].move.scratch)
        free(self.slots)
        free(self.idle)

    cdef void release(self) noexcept:
        uring_close(&self.ring)
        if self.work_fd >= 0:
            close(self.work_fd)
        if self.ready_fd >= 0:
            close(self.ready_fd)
        self.work_fd = -1
        self.ready_fd = -1

    def close(self):
        """Release the ring and the buffers. `serve` must have returned."""
        self.release()
        self.held.clear()

    def has_room(self):
        return self.submitted - MOST_TABLES not in self.held

    def submit(self, const int64_t[:, ::1] requests, uint8_t[::1] buffer):
        """Queue a table of requests, and return its ticket."""
        self.reader.check(requests, buffer)
        if not self.has_room() or self.closing:
            raise ValueError("the ring is full or closed")
        cdef int64_t ticket = self.submitted
        self.tables[ticket % MOST_TABLES] = Table(&requests[0, 0], &buffer[0], requests.shape[0], 0, 0, 0, 0, 0, 0, 0)
        self.held[ticket] = requests, buffer
        shared_store(&self.submitted, ticket + 1)
        notify(self.work_fd)
        return ticket

    def collect(self):
        """Return (ticket, error or None) for each table that has ended since the last call."""
        cdef uint64_t count
        cdef Table* table
        cdef int64_t ticket
        if read(self.ready_fd, &count, 8) < 0:
            return []
        ended = []
        for ticket in self.held:
            table = &self.tables[ticket % MOST_TABLES]
            if shared_load(&table.whole):
                ended.append((ticket, self.reader.error(
                    table.requests + WIDTH * table.culprit, table.outcome, table.moved, table.opening
                ) if table.outcome != DONE else None))
        for entry in ended:
            del self.held[entry[0]]
        return ended

    def waiting(self):
        """Return the file and the seconds so far of the oldest call under way. The seconds are 0 if there is none."""
        cdef int64_t since
        cdef int64_t now = now_ns()
        cdef int64_t oldest = now
        cdef int64_t file = 0
        for i in range(self.depth):
            since = shared_load(&self.slots[i].since_ns)
            if 0 < since < oldest:
                oldest = since
                file = self.slots[i].file
        return file, (now - oldest) * 1e-9

    def finish(self):
        """Make `serve` return as soon as the calls in flight have ended."""
        shared_store(&self.closing, 1)
        if self.work_fd >= 0:
            notify(self.work_fd)

    def serve(self):
        cdef uring_answer answer
        cdef int failure = 0
        cdef bint listening = False
        cdef int64_t now
        with nogil:
            while not failure:
                if not shared_load(&self.closing):
                    if not listening:
                        uring_add(&self.ring, URING_READ, self.work_fd, &self.rung, 8, 0, 0, self.depth)
                        listening = True
                    self.fill_slots()
                elif not listening and self.idle_count == self.depth:
                    break
                failure = uring_enter(&self.ring, 1)
                now = now_ns()
                while uring_take(&self.ring, &answer):
                    if answer.tag == <uint64_t>self.depth:
                        listening = False
                    else:
                        self.go_on(&self.slots[answer.tag], answer.result, now)
        if failure:
            raise OSError(failure, os.strerror(failure))

    cdef void fill_slots(self) noexcept nogil:
        cdef Table* table
        cdef Slot* slot
        while self.idle_count and self.current < shared_load(&self.submitted):
            table = &self.tables[self.current % MOST_TABLES]
            if table.outcome != DONE or not table.count:
                table.count = table.started
                self.current += 1
                self.hand_over(table)
                continue
            self.idle_count -= 1
            slot = &self.slots[self.idle[self.idle_count]]
            slot.table = table
            slot.request = table.requests + WIDTH * table.started
            slot.file = slot.request[FILE]
            slot.fd = -1
            table.started += 1
            self.current += table.started == table.count
            self.reader.begin(&slot.move, slot.request, table.buffer)
            self.find_descriptor(slot)
            if self.ring.unsent >= SENT_AT_ONCE:
                uring_enter(&self.ring, 0)  # if this fails, the next call in `serve` fails too and reports it

    cdef void hand_over(self, Table* table) noexcept nogil:
        if table.ended == table.count:
            shared_store(&table.whole, 1)
            notify(self.ready_fd)

    cdef void end(self, Slot* slot, int outcome) noexcept nogil:
        cdef Table* table = slot.table
        cdef int64_t number = (slot.request - table.requests) // WIDTH
        if outcome != DONE and (table.outcome == DONE or number < table.culprit):
            table.culprit = number
            table.outcome = outcome
            table.moved = slot.move.moved
            table.opening = slot.fd < 0
        if slot.claimed == OPEN_FOR_ONE and slot.fd >= 0:
            close(slot.fd)
        shared_store(&slot.since_ns, 0)
        self.idle[self.idle_count] = slot - self.slots
        self.idle_count += 1
        table.ended += 1
        self.hand_over(table)

    cdef void nap(self, Slot* slot, int state, int64_t until) noexcept nogil:
        slot.state = state
        slot.alarm[0] = until // 1000000000
        slot.alarm[1] = until % 1000000000
        uring_add(&self.ring, URING_TIMEOUT, -1, slot.alarm, 1, 0, URING_ABSOLUTE, slot - self.slots)

    cdef void find_descriptor(self, Slot* slot) noexcept nogil:
        if shared_load(&self.reader.stopped):
            self.end(slot, STOPPED)
            return
        slot.claimed = self.reader.claim(slot.file, slot.request[FLAGS] & ONCE)
        if slot.claimed >= 0:
            slot.fd = slot.claimed
            self.transfer(slot)
        elif slot.claimed == BEING_OPENED:
            self.nap(slot, AWAIT_DESCRIPTOR, now_ns() + LOOK_AGAIN_NS)
        elif self.reader.paths.spell(slot.file, slot.path):
            slot.since_ns = now_ns()
            self.send_open(slot)
        else:
            slot.state = AWAIT_OPEN
            self.go_on(slot, -ENAMETOOLONG, 0)

    cdef void transfer(self, Slot* slot) noexcept nogil:
        cdef Move* move = &slot.move
        cdef int outcome = self.reader.aim(move) if move.moved < move.length else DONE
        if outcome != DONE or move.moved == move.length:
            self.end(slot, outcome)
            return
        slot.since_ns = now_ns()
        self.send_read(slot)

    cdef void send_open(self, Slot* slot) noexcept nogil:
        slot.state = AWAIT_OPEN
        uring_add(&self.ring, URING_OPENAT, AT_FDCWD, slot.path, 0, 0, self.reader.open_flags, slot - self.slots)

    cdef void send_read(self, Slot* slot) noexcept nogil:
        cdef Move* move = &slot.move
        slot.state = AWAIT_READ
        uring_add(&self.ring, URING_READ, slot.fd, move.target, move.size, move.start, 0, slot - self.slots)

    cdef void go_on(self, Slot* slot, int result, int64_t now) noexcept nogil:
        cdef int outcome
        if slot.state == AWAIT_DESCRIPTOR:
            self.find_descriptor(slot)
        elif slot.state == RETRY_OPEN:
            self.send_open(slot)
        elif slot.state == RETRY_READ:
            self.send_read(slot)
        elif result in (-EAGAIN, -EINTR) and slot.state != AWAIT_THROTTLE and not shared_load(&self.reader.stopped):
            # `since_ns` is not reset, so the stall timeout catches a call that is refused for ever.
            self.nap(slot, RETRY_OPEN if slot.state == AWAIT_OPEN else RETRY_READ, now + TRY_AGAIN_NS)
        elif slot.state == AWAIT_OPEN:
            outcome = self.reader.admit(slot.file, result) if result >= 0 else DONE
            if outcome != DONE:
                close(result)
                result = -outcome
            if slot.claimed == OPEN_FOR_ALL:
                self.reader.publish(slot.file, result)
            if result < 0:
                self.end(slot, -result)
                return
            slot.fd = result
            self.meter.opened(slot - self.slots, slot.since_ns, now, slot.file)
            self.transfer(slot)
        elif slot.state == AWAIT_READ and result < 0:
            self.end(slot, -result)
        else:
            if slot.state == AWAIT_READ:
                slot.got = result
                slot.due_ns = now
                if self.reader.throttle.active:  # as in Reader.finish, a wait that overran shortens the next
                    slot.due_ns = self.reader.throttle.due_ns(slot.since_ns - slot.late_ns, now - slot.since_ns, result)
            if now < slot.due_ns and not shared_load(&self.reader.stopped):
                self.nap(slot, AWAIT_THROTTLE, min(slot.due_ns, now + LONGEST_NAP_NS))
                return
            slot.late_ns = max(<int64_t>0, now - slot.due_ns)
            if now >= slot.due_ns:  # As in Reader.count, a read does not count if a stop cut its wait short.
                self.meter.moved(slot - self.slots, slot.since_ns, now, slot.file, slot.move.start, slot.got)
            outcome = self.reader.land(&slot.move, slot.got)
            if outcome == DONE:
                self.transfer(slot)
            else:
                self.end(slot, outcome)
