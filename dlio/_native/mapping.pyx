"""Reads that copy from a memory map of the file, so that page faults do the I/O."""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close

from dlio._native.atomics cimport shared_load, shared_store, shared_swap
from dlio._native.clock cimport nap_until, now_ns
from dlio._native.decoding cimport PieceDecoder
from dlio._native.meter cimport Meter
from dlio._native.reads cimport DONE, SHORT, STOPPED, Reader, Reading
from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, ONCE, WIDTH

cdef extern from *:
    void __builtin_prefetch(const void* address, int for_writing, int locality) noexcept nogil

cdef extern from "<fcntl.h>" nogil:
    enum:
        POSIX_FADV_SEQUENTIAL
    int posix_fadvise(int fd, long offset, long length, int advice)

cdef enum:
    # The states of a file's entry in the table of maps.
    UNMAPPED = 0
    BEING_MAPPED = 1
    MAPPED = 2

    # A scattered copy waits first for the page tables and then for the bytes, so each is fetched some requests ahead.
    # The CPU waits for a prefetch's walk through the page tables, but makes several walks side by side.
    PAGES_AT_ONCE = 16
    BYTES_AHEAD = 2
    MOST_FETCHED = 2048
    LINE_BYTES = 64
    ORDERED_BYTES = 16384


cdef struct Map:
    uint8_t* start
    int64_t size, state


cdef int make_map(Map* made, int fd, bint sequential) noexcept nogil:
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
        if sequential:  # The kernel then reads further around each page fault.
            posix_fadvise(fd, 0, status.st_size, POSIX_FADV_SEQUENTIAL)
    return DONE


cdef void copy_in_order(uint8_t* target, const uint8_t* source, int64_t size) noexcept nogil:
    # memcpy touches the end of a long range first. That defeats the kernel's read-ahead, and halves a cold copy's rate.
    cdef int64_t done = 0
    while done < size:
        memcpy(target + done, source + done, min(size - done, <int64_t>ORDERED_BYTES))
        done += ORDERED_BYTES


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
    cdef public bint sequential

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
                outcome = make_map(shared, fd, self.sequential)
                shared_store(&shared.state, MAPPED if outcome == DONE else UNMAPPED)
                return outcome
            nap_until(now_ns() + 10000)
        return DONE

    cdef inline void prefetch(self, const Reading* reading, int64_t ahead, int64_t most) noexcept nogil:
        # Fetch up to `most` bytes of a later request. A prefetch causes no page fault, and so no I/O.
        if reading.done + ahead >= reading.count:
            return
        cdef const int64_t* request = reading.requests + (reading.done + ahead) * WIDTH
        cdef const Map* source = &self.maps[request[FILE]]
        if shared_load(<int64_t*>&source.state) != MAPPED:
            return
        cdef const uint8_t* line = source.start + request[OFFSET]
        cdef const uint8_t* end = line + min(request[LENGTH], most)
        while line < end:
            __builtin_prefetch(line, False, 0)  # It is read once, and must not push the batch out of the cache.
            line += LINE_BYTES

    cdef int copy(
        self, const Map* source, const int64_t* request, Reading* reading, Meter meter, PieceDecoder decoder
    ) noexcept nogil:
        cdef uint8_t* out = reading.buffer + request[AT]
        cdef int64_t size
        if request[LENGTH] > source.size - request[OFFSET] or request[OFFSET] < 0:
            reading.moved = max(source.size - request[OFFSET], <int64_t>0)
            return SHORT
        while reading.moved < request[LENGTH]:
            if shared_load(&self.stopped):
                return STOPPED
            size = min(request[LENGTH] - reading.moved, self.transfer_size)
            meter.since_ns = reading.now_ns or meter.time_ns()
            if self.sequential:
                copy_in_order(out + reading.moved, source.start + request[OFFSET] + reading.moved, size)
            else:
                memcpy(out + reading.moved, source.start + request[OFFSET] + reading.moved, size)
            self.count(reading, meter, request[OFFSET] + reading.moved, size)
            reading.moved += size
            self.arrived(reading, meter, decoder, out + reading.moved, size)
        return DONE

    cdef void read_table(self, Reading* reading, Meter meter, PieceDecoder decoder) noexcept nogil:
        cdef const int64_t* request
        cdef int fd
        cdef bint once
        cdef int64_t ahead
        cdef Map private_map
        cdef Map* source
        while reading.done < reading.count:
            request = reading.requests + reading.done * WIDTH
            once = request[FLAGS] & ONCE
            reading.moved = 0
            fd = self.descriptor(request[FILE], &once, meter, reading)
            reading.opening = fd < 0
            if fd < 0:
                reading.outcome = -fd
                break
            source = &private_map if once else &self.maps[request[FILE]]
            reading.outcome = make_map(source, fd, self.sequential) if once else self.share_map(source, fd)
            if reading.outcome == DONE:
                if reading.done % PAGES_AT_ONCE == 0:
                    for ahead in range(PAGES_AT_ONCE):
                        self.prefetch(reading, BYTES_AHEAD + 1 + ahead, 1)
                self.prefetch(reading, BYTES_AHEAD, MOST_FETCHED)
                reading.outcome = self.copy(source, request, reading, meter, decoder)
            if once:
                unmap(source)
                close(fd)
                reading.now_ns = 0
            if reading.outcome != DONE:
                break
            reading.done += 1
        meter.since_ns = 0

    cdef void close_file(self, int64_t file) noexcept nogil:
        if 0 <= file < self.files and self.maps[file].state == MAPPED:
            unmap(&self.maps[file])
        Reader.close_file(self, file)
