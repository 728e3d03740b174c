"""Reads that copy from a memory map of the file, so that page faults do the I/O."""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close

from dlio._native.clock cimport nap_until, now_ns
from dlio._native.reads cimport (
    DONE, LONGEST_NAP_NS, SHORT, STOPPED, Meter, Reader, shared_load, shared_store, shared_swap,
)
from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, ONCE

cdef extern from *:
    void __builtin_prefetch(const void* address) noexcept nogil

cdef enum:
    # The states of a file's entry in the table of maps.
    UNMAPPED = 0
    BEING_MAPPED = 1
    MAPPED = 2

    AHEAD_BYTES = 1024
    LINE_BYTES = 64


cdef struct Map:
    uint8_t* start
    int64_t size, state


cdef int make_map(Map* made, int fd) noexcept nogil:
    # Map only what the file holds now, because touching a page beyond its end would kill the process.
    cdef struct_stat status
    cdef void* start
    made.start = NULL
    made.size = 0
    if fstat(fd, &status):
        return errno
    if status.st_size:
        start = mmap(NULL, status.st_size, PROT_READ, MAP_SHARED, fd, 0)
        if start == MAP_FAILED:
            return errno
        made.start = <uint8_t*>start
        made.size = status.st_size
    return DONE


cdef inline void look_ahead(const Map* source, int64_t offset, int64_t length) noexcept nogil:
    # Prefetch the next request's first bytes while this one is copied. A prefetch causes no page fault, and so no I/O.
    cdef int64_t end = min(offset + min(length, <int64_t>AHEAD_BYTES), source.size)
    while 0 <= offset < end:
        __builtin_prefetch(source.start + offset)
        offset += LINE_BYTES


cdef void unmap(Map* made) noexcept nogil:
    if made.start:
        munmap(made.start, made.size)
    made.start = NULL
    made.size = 0
    made.state = UNMAPPED


@cython.final
cdef class MappedReader(Reader):
    """A reader that maps each file for as long as it is open. Each copy of up to a transfer counts as one read."""

    cdef Map* maps
    cdef int64_t files

    def __cinit__(self):
        self.maps = <Map*>calloc(self.paths.count + 1, sizeof(Map))
        if not self.maps:
            raise MemoryError
        self.files = self.paths.count

    def __dealloc__(self):
        cdef int64_t file
        for file in range(self.files if self.open_now else 0):
            unmap(&self.maps[file])
        free(self.maps)

    cdef int share_map(self, Map* shared, int fd) noexcept nogil:
        cdef int outcome
        while shared_load(&shared.state) != MAPPED:
            if shared_load(&self.stopped):
                return STOPPED
            if shared_swap(&shared.state, UNMAPPED, BEING_MAPPED):
                outcome = make_map(shared, fd)
                shared_store(&shared.state, MAPPED if outcome == DONE else UNMAPPED)
                return outcome
            nap_until(now_ns() + 10000)
        return DONE

    cdef int copy(
        self, const Map* source, const int64_t* request, uint8_t* out, int64_t* moved, Meter meter
    ) noexcept nogil:
        cdef int64_t size, began, ended, due
        if request[LENGTH] > source.size - request[OFFSET] or request[OFFSET] < 0:
            moved[0] = max(source.size - request[OFFSET], <int64_t>0)
            return SHORT
        while moved[0] < request[LENGTH]:
            if shared_load(&self.stopped):
                return STOPPED
            size = min(request[LENGTH] - moved[0], self.transfer_size)
            began = now_ns()
            meter.since_ns = began
            memcpy(out + moved[0], source.start + request[OFFSET] + moved[0], size)
            ended = now_ns()
            if self.throttle.active:
                due = self.throttle.due_ns(began, ended - began, size)
                while ended < due and not shared_load(&self.stopped):
                    nap_until(min(due, ended + LONGEST_NAP_NS))
                    ended = now_ns()
            meter.moved(0, began, ended, request[FILE], request[OFFSET] + moved[0], size)
            moved[0] += size
        return DONE

    def read(self, const int64_t[:, ::1] requests, uint8_t[::1] buffer, Meter meter not None, decoder=None):
        """Read every request, whole, into `buffer`. `decoder` is not called, so its `finish` does all the decoding."""
        cdef Py_ssize_t i = 0
        cdef int64_t moved = 0
        cdef int fd = 0
        cdef int outcome = DONE
        cdef bint once
        cdef Map private_map
        cdef Map* source
        self.check(requests, buffer)
        with nogil:
            for i in range(requests.shape[0]):
                once = requests[i, FLAGS] & ONCE
                moved = 0
                fd = self.descriptor(requests[i, FILE], &once, meter)
                if fd < 0:
                    outcome = -fd
                    break
                source = &private_map if once else &self.maps[requests[i, FILE]]
                outcome = make_map(source, fd) if once else self.share_map(source, fd)
                if outcome == DONE:
                    if i + 1 < requests.shape[0] and requests[i + 1, FILE] == requests[i, FILE]:
                        look_ahead(source, requests[i + 1, OFFSET], requests[i + 1, LENGTH])
                    outcome = self.copy(source, &requests[i, 0], &buffer[requests[i, AT]], &moved, meter)
                if once:
                    unmap(source)
                    close(fd)
                if outcome != DONE:
                    break
            meter.since_ns = 0
        if outcome != DONE:
            raise self.error(&requests[i, 0], outcome, moved, fd < 0)

    cdef void close_file(self, int64_t file) noexcept nogil:
        if 0 <= file < self.files and self.maps[file].state == MAPPED:
            unmap(&self.maps[file])
        Reader.close_file(self, file)
