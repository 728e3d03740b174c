from libc.stdint cimport int32_t, int64_t, uint8_t

from dlio._native.decoding cimport Decoding, PieceDecoder
from dlio._native.meter cimport Meter
from dlio._native.open_pattern cimport OpenPattern
from dlio._native.paths cimport Paths
from dlio._native.throttle cimport Throttle

cdef enum:
    # What `claim` returns if it has no descriptor to give.
    BEING_OPENED = -1
    OPEN_FOR_ALL = -2
    OPEN_FOR_ONE = -3

    # The outcomes of a request that are not an errno.
    DONE = 0
    SHORT = -1
    STOPPED = -2
    CHANGED = 4096  # the file is not the one that was indexed; like an errno, it is positive


cdef struct Move:
    # A request in progress: `length` bytes from `offset` to `out`, of which `moved` have arrived.
    uint8_t* out
    int64_t offset, length, moved
    bint padded
    # The arguments of its next system call.
    uint8_t* target
    int64_t start, size
    # An aligned bounce buffer, for O_DIRECT reads into unaligned memory. The owner of the move frees it.
    uint8_t* scratch
    int64_t scratch_bytes


cdef struct Reading:
    # A table of requests in progress. `outcome` is that of the request at `done`.
    const int64_t* requests
    int64_t count, done
    uint8_t* buffer
    int outcome
    bint opening  # whether it was the open that failed
    int64_t moved  # bytes of that request
    int64_t now_ns  # A clock costs a tenth as much as a small read, so one call's end serves as the next one's start.
    int64_t late_ns  # how far the last throttled wait overran. The next is that much shorter, so that none add up.
    Decoding* decoding  # It follows the requests, unless it is NULL.
    int64_t undecoded_bytes


cdef class Reader:
    cdef Paths paths
    cdef Throttle throttle
    cdef int32_t* descriptors
    cdef int64_t transfer_size, most_open, open_now, block
    cdef int32_t stopped
    cdef int open_flags
    cdef int64_t evict_bytes
    cdef readonly int64_t rechecks  # the fstat calls of `check_open`
    cdef uint8_t* evicted  # a flag for each file
    cdef OpenPattern pattern  # or None

    cdef int claim(self, int64_t file, bint once) noexcept nogil
    cdef int admit(self, int64_t file, int fd) noexcept nogil
    cdef void publish(self, int64_t file, int fd) noexcept nogil
    cdef void begin(self, Move* move, const int64_t* request, uint8_t* buffer) noexcept nogil
    cdef int aim(self, Move* move) noexcept nogil
    cdef int land(self, Move* move, int64_t got) noexcept nogil
    cdef check(self, const int64_t[:, ::1] requests, uint8_t[::1] buffer)
    cdef error(self, const int64_t* request, int outcome, int64_t moved, bint opening)
    cdef int open_path(self, int64_t file, Meter meter, Reading* reading) noexcept nogil
    cdef int descriptor(self, int64_t file, bint* once, Meter meter, Reading* reading) noexcept nogil
    cdef void count(self, Reading* reading, Meter meter, int64_t offset, int64_t size) noexcept nogil
    cdef void arrived(
        self, Reading* reading, Meter meter, PieceDecoder decoder, const uint8_t* end, int64_t size
    ) noexcept nogil
    cdef int finish(self, int fd, Move* move, Meter meter, Reading* reading, PieceDecoder decoder) noexcept nogil
    cdef int read_aside(self, int fd, int64_t offset, int64_t length, Meter meter, Reading* reading) noexcept nogil
    cdef int read_headers(self, int fd, Meter meter, Reading* reading) noexcept nogil
    cdef int finish_whole(self, int fd, Move* move, Meter meter, Reading* reading, PieceDecoder decoder) noexcept nogil
    cdef int read_in_pattern(
        self, const int64_t* request, Move* move, Meter meter, Reading* reading, PieceDecoder decoder
    ) noexcept nogil
    cdef void read_table(self, Reading* reading, Meter meter, PieceDecoder decoder) noexcept nogil
    cdef error_of(self, const Reading* reading)
    cdef bint read_one(self, int64_t file, uint8_t* out, int64_t offset, int64_t length, Meter meter) noexcept nogil
    cdef bint has_changed(self, int64_t file) noexcept nogil
    cdef void close_file(self, int64_t file) noexcept nogil
