"""Batched positional reads: many requests for one release of the GIL, each counted, timed and throttled."""

import os

import numpy as np

from dlio.errors import DlioError, damaged, failed

from libc.errno cimport EINTR, EINVAL, ENAMETOOLONG, ENOMEM
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport calloc, free, getenv, malloc
from libc.string cimport memcpy, memset
from posix.fcntl cimport O_RDONLY, open as open_file
from posix.stat cimport fstat, struct_stat
from posix.stdlib cimport posix_memalign
from posix.unistd cimport close, pread

from dlio._native.atomics cimport shared_add, shared_load, shared_store, shared_swap
from dlio._native.clock cimport nap_until, now_ns
from dlio._native.decoding cimport PieceDecoder
from dlio._native.meter cimport Meter
from dlio._native.open_pattern cimport OpenPattern
from dlio._native.paths cimport PATH_BYTES, Paths
from dlio._native.tables cimport AT, FILE, FLAGS, LENGTH, OFFSET, ONCE, PADDED, WIDTH
from dlio._native.throttle cimport LONGEST_NAP_NS, Throttle

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC
        O_DIRECT
        POSIX_FADV_DONTNEED
    int posix_fadvise(int fd, long offset, long length, int advice)

cdef extern from * nogil:
    void __builtin_prefetch(const void* address)

cdef extern from "plain_calls.h" nogil:
    long negated_errno(long result)
    int plain_open(const char* path, long flags)
    int64_t plain_pread(long fd, void* out, int64_t size, int64_t offset)
    int plain_close(long fd)
    int plain_fstat(long fd, struct_stat* status)

cdef enum:
    # A file's entry in the table of descriptors is its descriptor plus one, or one of these.
    CLOSED = 0
    OPENING = -1

    LARGEST_READ = 0x7FFFF000  # Linux moves no more in one call
    LARGEST_SCRATCH = 16777216
    ROWS_AHEAD = 2
    DECODED_AT_ONCE = 32768  # A decoder waits for so many new bytes, since timing it takes a look at the clock.

# A preloaded library, such as Darshan, sees only the calls that go through the C library.
cdef bint through_libc = getenv("LD_PRELOAD") != NULL


cdef class Reader:
    """Reads from a set of files, for any number of threads at once.

    Up to `most_open` files stay open until `close`. Any further file is opened for each request. With a `block`, which
    is a power of two no larger than the transfer size, it reads whole blocks with O_DIRECT.
    """

    def __cinit__(
        self, Paths paths not None, int64_t transfer_size, Throttle throttle not None, int64_t most_open,
        int64_t block=0,
    ):
        self.paths = paths
        self.throttle = throttle
        self.most_open = most_open
        self.block = block
        self.transfer_size = min(transfer_size or LARGEST_READ, <int64_t>LARGEST_READ) & -(block or 1)
        if block & (block - 1) or self.transfer_size <= 0:
            raise ValueError(f"blocks of {block} bytes do not suit transfers of {transfer_size}")
        self.open_flags = O_RDONLY | O_CLOEXEC | (O_DIRECT if block else 0)
        self.descriptors = <int32_t*>calloc(paths.count + 1, sizeof(int32_t))
        if not self.descriptors:
            raise MemoryError

    def __dealloc__(self):
        cdef int64_t file = 0
        while self.open_now:  # files are still open only if a thread was stuck when its engine closed
            if self.descriptors[file] > 0:
                close(self.descriptors[file] - 1)
                self.open_now -= 1
            file += 1
        free(self.descriptors)
        free(self.evicted)

    def follow(self, OpenPattern pattern not None):
        """Begin an epoch of a pattern, and take over the files that it kept open. Call this before any read."""
        cdef int64_t file
        if pattern.requests.shape[0] != self.paths.count:
            raise ValueError("the pattern is for another number of files")
        self.pattern = pattern
        if pattern.epoch < 0 or not pattern.keeps_open:
            pattern.epoch += 1
            pattern.requests[:] = 0
        for file in range(pattern.kept.shape[0]):
            self.publish(file, pattern.kept[file] - 1)
            pattern.kept[file] = CLOSED

    def evict_at_open(self, int64_t most_bytes):
        """Drop each file of up to `most_bytes` from the page cache as it is first opened. Call this before any read."""
        self.evicted = self.evicted or <uint8_t*>calloc(self.paths.count + 1, 1)
        if not self.evicted:
            raise MemoryError
        self.evict_bytes = most_bytes

    def evict_again(self, files):
        """Let the next open of each of `files` evict it, as the first did."""
        cdef int64_t file
        for file in files if self.evicted else ():
            if not 0 <= file < self.paths.count:
                raise IndexError(file)
            self.evicted[file] = False

    @property
    def stats_at_open(self):
        """Whether each open is followed by an fstat."""
        return self.paths.checked or self.evict_bytes > 0

    def opened(self, int64_t file, int fd):
        """Check and, if due, evict a file that the caller has opened and will close, as the reader does for its own."""
        cdef int outcome
        if not 0 <= file < self.paths.count:
            raise IndexError(file)
        with nogil:
            outcome = self.admit(file, fd)
        if outcome == CHANGED:
            raise self.changed_error(file)
        if outcome != DONE:
            raise OSError(outcome, os.strerror(outcome))

    # The steps of a request. `Ring` uses them too.

    cdef int claim(self, int64_t file, bint once) noexcept nogil:
        # Return the file's descriptor, or BEING_OPENED, OPEN_FOR_ALL or OPEN_FOR_ONE. A caller that gets OPEN_FOR_ALL
        # must open the file and call `publish`.
        cdef int entry
        while not once:
            entry = shared_load(&self.descriptors[file])
            if entry != CLOSED:
                return BEING_OPENED if entry == OPENING else entry - 1
            once = shared_load(&self.open_now) >= self.most_open
            if not once and shared_swap(&self.descriptors[file], CLOSED, OPENING):
                return OPEN_FOR_ALL
        return OPEN_FOR_ONE

    cdef int admit(self, int64_t file, int fd) noexcept nogil:
        # Check a file that has just been opened, and evict it if that is due. Return DONE, CHANGED or an errno.
        cdef struct_stat status
        if not self.paths.checked and not self.evict_bytes:
            return DONE
        cdef int result = negated_errno(fstat(fd, &status)) if through_libc else plain_fstat(fd, &status)
        if result:
            return -result
        if self.paths.differs(file, &status):
            return CHANGED
        if 0 < status.st_size <= self.evict_bytes and not self.evicted[file]:
            self.evicted[file] = True
            # A failure here shows later, in the count of bytes that the kernel fetched.
            posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED)
        return DONE

    cdef void publish(self, int64_t file, int fd) noexcept nogil:
        shared_add(&self.open_now, fd >= 0)
        shared_store(&self.descriptors[file], fd + 1 if fd >= 0 else CLOSED)

    cdef void begin(self, Move* move, const int64_t* request, uint8_t* buffer) noexcept nogil:
        move.out = buffer + request[AT]
        move.offset = request[OFFSET]
        move.length = request[LENGTH]
        move.moved = 0
        move.padded = request[FLAGS] & PADDED or not (<int64_t>move.out | move.offset | move.length) & (self.block - 1)

    cdef int aim(self, Move* move) noexcept nogil:
        # Set the arguments of the next system call of an unfinished move. Return DONE, STOPPED or ENOMEM.
        cdef int64_t mask = -(self.block or 1)
        if shared_load(&self.stopped):
            return STOPPED
        move.start = (move.offset + move.moved) & mask
        move.size = min(((move.offset + move.length + ~mask) & mask) - move.start, self.transfer_size)
        move.target = move.out + (move.start - move.offset)
        if self.block and not move.padded:
            move.size = min(move.size, <int64_t>LARGEST_SCRATCH)
            if move.size > move.scratch_bytes:
                free(move.scratch)
                move.scratch = NULL
                move.scratch_bytes = 0
                if posix_memalign(<void**>&move.scratch, max(self.block, <int64_t>sizeof(void*)), move.size):
                    return ENOMEM
                move.scratch_bytes = move.size
            move.target = move.scratch
        return DONE

    cdef int land(self, Move* move, int64_t got) noexcept nogil:
        # Account for a system call that returned `got` bytes. Return DONE, or SHORT at the end of the file.
        cdef int64_t before = move.offset + move.moved - move.start
        cdef int64_t useful = min(got - before, move.length - move.moved)
        if useful <= 0:
            return SHORT
        if move.target == move.scratch:
            memcpy(move.out + move.moved, move.scratch + before, useful)
        move.moved += useful
        return DONE

    cdef check(self, const int64_t[:, ::1] requests, uint8_t[::1] buffer):
        cdef Py_ssize_t i
        cdef int64_t start, end
        if requests.shape[1] != WIDTH:
            raise ValueError("not a table of requests")
        for i in range(requests.shape[0]):
            start = requests[i, AT]
            end = requests[i, AT] + requests[i, LENGTH]
            if self.block and requests[i, FLAGS] & PADDED:
                start -= requests[i, OFFSET] & (self.block - 1)
                end += -(requests[i, OFFSET] + requests[i, LENGTH]) & (self.block - 1)
            if not (
                0 <= requests[i, FILE] < self.paths.count and requests[i, LENGTH] >= 0
                and 0 <= start <= end <= buffer.shape[0]
            ):
                raise ValueError(f"request {i} names no file or does not fit the buffer")

    def changed_error(self, int64_t file):
        """Return the error for a file that has changed. A generated file that has shrunk is reported as truncated."""
        cdef int64_t size, wanted
        if self.paths.newest_ns:
            size = self.paths.sizes(np.array([file]))[0]
            wanted = self.paths.expected[file]
            if 0 <= size < wanted:
                return damaged(self.paths[file], size, f"it has {size} bytes, and was generated with {wanted}")
        return self.paths.changed_error(file)

    cdef error(self, const int64_t* request, int outcome, int64_t moved, bint opening):
        path = self.paths[request[FILE]]
        offset = request[OFFSET] + moved
        if outcome == SHORT:
            return damaged(path, offset, f"the file ends {request[LENGTH] - moved} or more bytes too soon")
        if outcome == CHANGED:
            return self.changed_error(request[FILE])
        if outcome == STOPPED:
            return DlioError("reading was stopped")
        if outcome == EINVAL and self.block:
            return DlioError(
                f"{path} cannot be read with O_DIRECT in blocks of {self.block} bytes. Set reader.odirect=false."
            )
        cause = OSError(outcome, os.strerror(outcome))
        return failed("open", path, cause) if opening else failed("read", f"{path} at offset {offset}", cause)

    # A request with blocking system calls.

    cdef int open_path(self, int64_t file, Meter meter, Reading* reading) noexcept nogil:
        # Return a descriptor, or a negated errno or CHANGED.
        cdef char[PATH_BYTES] path
        cdef int outcome
        cdef int fd = -EINTR
        if not self.paths.spell(file, path):
            return -ENAMETOOLONG
        meter.since_ns = meter.time_ns()
        while fd == -EINTR:
            fd = negated_errno(open_file(path, self.open_flags)) if through_libc else plain_open(path, self.open_flags)
        if fd < 0:
            return fd
        outcome = self.admit(file, fd)
        if outcome != DONE:
            close(fd)
            return -outcome
        reading.now_ns = max(meter.since_ns, meter.time_ns())
        meter.opened(0, meter.since_ns, reading.now_ns, file)
        return fd

    cdef int descriptor(self, int64_t file, bint* once, Meter meter, Reading* reading) noexcept nogil:
        cdef int fd
        cdef int claimed = self.claim(file, once[0])
        meter.file = file
        while claimed == BEING_OPENED:
            if shared_load(&self.stopped):
                return -EINTR
            nap_until(now_ns() + 10000)
            reading.now_ns = 0
            claimed = self.claim(file, False)
        once[0] = claimed == OPEN_FOR_ONE
        fd = claimed if claimed >= 0 else self.open_path(file, meter, reading)
        if claimed == OPEN_FOR_ALL:
            self.publish(file, fd)
        return fd

    cdef void count(self, Reading* reading, Meter meter, int64_t offset, int64_t size) noexcept nogil:
        # Count a read that began at `meter.since_ns` and has just ended, after any wait that the throttle asks for.
        cdef int64_t began = meter.since_ns
        cdef int64_t ended = max(began, meter.time_ns())
        cdef int64_t due
        if self.throttle.active:
            due = self.throttle.due_ns(began - reading.late_ns, ended - began, size)
            while ended < due and not shared_load(&self.stopped):
                nap_until(min(due, ended + LONGEST_NAP_NS))
                ended = meter.time_ns()
            if ended < due:  # A stop cut the wait short. The slowed storage would not have delivered these bytes.
                return
            reading.late_ns = ended - due
        meter.moved(0, began, ended, meter.file, offset, size)
        reading.now_ns = ended if meter.track is None else 0  # A trace takes time, which is not the next read's.

    cdef void arrived(
        self, Reading* reading, Meter meter, PieceDecoder decoder, const uint8_t* end, int64_t size
    ) noexcept nogil:
        # The last `size` bytes before `end` are new, and all requested bytes before them have arrived.
        reading.undecoded_bytes += size
        if not reading.decoding or reading.undecoded_bytes < DECODED_AT_ONCE:
            return
        cdef int64_t began = reading.now_ns or meter.time_ns()
        decoder.follow(reading.decoding, end - reading.buffer)
        reading.undecoded_bytes = 0
        reading.now_ns = max(began, meter.time_ns())
        reading.decoding.busy_ns += reading.now_ns - began

    cdef int finish(self, int fd, Move* move, Meter meter, Reading* reading, PieceDecoder decoder) noexcept nogil:
        # Read all of a move.
        cdef int64_t got
        cdef int outcome = DONE
        while move.moved < move.length and outcome == DONE:
            outcome = self.aim(move)
            if outcome != DONE:
                break
            meter.since_ns = reading.now_ns or meter.time_ns()
            if through_libc:
                got = negated_errno(pread(fd, move.target, move.size, move.start))
            else:
                got = plain_pread(fd, move.target, move.size, move.start)
            if got == -EINTR:
                continue
            if got < 0:
                return -got
            self.count(reading, meter, move.start, got)
            outcome = self.land(move, got)
            if move.target == move.scratch:
                reading.now_ns = 0
            self.arrived(reading, meter, decoder, move.out + move.moved, got)
        return outcome

    # A request in an `OpenPattern`.

    cdef int read_aside(self, int fd, int64_t offset, int64_t length, Meter meter, Reading* reading) noexcept nogil:
        # Read bytes that nobody wants. The file may end before them.
        cdef Move move
        cdef int outcome = ENOMEM
        cdef Reading aside
        memset(&move, 0, sizeof(Move))
        memset(&aside, 0, sizeof(Reading))
        move.out = <uint8_t*>malloc(length)
        move.offset = offset
        move.length = length
        if move.out:
            outcome = self.finish(fd, &move, meter, &aside, None)
        free(move.out)
        free(move.scratch)
        reading.now_ns = 0
        return DONE if outcome == SHORT else outcome

    cdef int read_headers(self, int fd, Meter meter, Reading* reading) noexcept nogil:
        cdef int64_t i
        cdef int outcome = DONE
        for i in range(self.pattern.header_reads.shape[0]):
            if outcome == DONE:
                outcome = self.read_aside(fd, 0, self.pattern.header_reads[i], meter, reading)
        return outcome

    cdef int finish_whole(self, int fd, Move* move, Meter meter, Reading* reading, PieceDecoder decoder) noexcept nogil:
        # Read a whole file, beginning with the leading reads. Those of no bytes come last, at its end.
        cdef int64_t i
        cdef int64_t length = move.length
        cdef int outcome = DONE
        for i in range(self.pattern.leading_reads.shape[0]):
            move.length = min(move.moved + self.pattern.leading_reads[i], length)
            if outcome == DONE:
                outcome = self.finish(fd, move, meter, reading, decoder)
        move.length = length
        if outcome == DONE:
            outcome = self.finish(fd, move, meter, reading, decoder)
        for i in range(self.pattern.leading_reads.shape[0]):
            if outcome == DONE and not self.pattern.leading_reads[i]:
                outcome = self.read_aside(fd, move.offset + length, 1, meter, reading)
        return outcome

    cdef int read_in_pattern(
        self, const int64_t* request, Move* move, Meter meter, Reading* reading, PieceDecoder decoder
    ) noexcept nogil:
        # Each open of a file but the last serves one request. In a stream, or if that is the file's only one, they
        # come first and read just headers.
        cdef int64_t file = request[FILE]
        cdef bint whole = request[FLAGS] & ONCE
        cdef bint spare = True
        cdef bint once
        cdef int64_t opens
        cdef int fd
        cdef int outcome = DONE
        while spare and outcome == DONE:
            spare = self.pattern.opens_again(file)
            once = spare or (whole and not self.pattern.keeps_open)
            spare = spare and (whole or self.pattern.streams)
            opens = meter.opens.count
            fd = self.descriptor(file, &once, meter, reading)
            reading.opening = fd < 0
            if fd < 0:
                return -fd
            if meter.opens.count > opens:
                outcome = self.read_headers(fd, meter, reading)
            if outcome == DONE and not spare and whole:
                outcome = self.finish_whole(fd, move, meter, reading, decoder)
            elif outcome == DONE and not spare:
                outcome = self.finish(fd, move, meter, reading, decoder)
            if once:
                close(fd)
                reading.now_ns = 0
        return outcome

    cdef bint read_one(self, int64_t file, uint8_t* out, int64_t offset, int64_t length, Meter meter) noexcept nogil:
        # One read, for kernels that follow offsets through a file. Return whether it worked; `read` gives the reason.
        cdef int64_t[WIDTH] request
        cdef Reading reading
        if not 0 <= file < self.paths.count:
            return False
        memset(request, 0, sizeof(request))
        request[FILE] = file
        request[OFFSET] = offset
        request[LENGTH] = length
        memset(&reading, 0, sizeof(Reading))
        reading.requests = request
        reading.count = 1
        reading.buffer = out
        Reader.read_table(self, &reading, meter, None)
        return reading.outcome == DONE

    cdef void read_table(self, Reading* reading, Meter meter, PieceDecoder decoder) noexcept nogil:
        # Read requests until the last or until one fails. For a decoder, they must fill the buffer from front to back.
        cdef const int64_t* request
        cdef int fd
        cdef bint once
        cdef Move move
        memset(&move, 0, sizeof(Move))
        while reading.done < reading.count:
            request = reading.requests + reading.done * WIDTH
            __builtin_prefetch(request + ROWS_AHEAD * WIDTH)  # Another core has written the table.
            self.begin(&move, request, reading.buffer)
            once = request[FLAGS] & ONCE
            if once and reading.done + 2 < reading.count:
                self.paths.prefetch(request[WIDTH + FILE], request[2 * WIDTH + FILE])
            if self.pattern is not None:
                reading.outcome = self.read_in_pattern(request, &move, meter, reading, decoder)
            else:
                fd = self.descriptor(request[FILE], &once, meter, reading)
                reading.opening = fd < 0
                reading.outcome = -fd if fd < 0 else self.finish(fd, &move, meter, reading, decoder)
                if once and fd >= 0:
                    if through_libc:
                        close(fd)
                    else:
                        plain_close(fd)
                    reading.now_ns = 0
            if reading.outcome != DONE:
                break
            reading.done += 1
        reading.moved = move.moved
        free(move.scratch)
        meter.since_ns = 0

    cdef error_of(self, const Reading* reading):
        return self.error(reading.requests + reading.done * WIDTH, reading.outcome, reading.moved, reading.opening)

    def read(self, const int64_t[:, ::1] requests, uint8_t[::1] buffer, Meter meter not None):
        """Read every request, whole, into `buffer`."""
        cdef Reading reading
        self.check(requests, buffer)
        memset(&reading, 0, sizeof(Reading))
        reading.requests = &requests[0, 0]
        reading.count = requests.shape[0]
        reading.buffer = &buffer[0]
        with nogil:
            self.read_table(&reading, meter, None)
        if reading.outcome != DONE:
            raise self.error_of(&reading)

    cdef bint has_changed(self, int64_t file) noexcept nogil:
        # Whether a file is open, and has changed since.
        cdef int entry = shared_load(&self.descriptors[file]) if 0 <= file < self.paths.count else CLOSED
        if entry > 0 and self.paths.checked:
            shared_add(&self.rechecks, 1)
        return entry > 0 and self.paths.changed(file, entry - 1)

    def check_open(self, const int64_t[:] files=None):
        """Raise if any open file among `files`, or among all, has changed. No thread may be closing those files."""
        cdef int64_t i, file
        cdef int64_t culprit = -1
        cdef int64_t count = self.paths.count if files is None else files.shape[0]
        with nogil:
            for i in range(count if shared_load(&self.open_now) else 0):
                file = i if files is None else files[i]
                if self.has_changed(file):
                    culprit = file
                    break
        if culprit >= 0:
            raise self.changed_error(culprit)

    cdef void close_file(self, int64_t file) noexcept nogil:
        if self.pattern is not None and self.pattern.keeps_open:
            return
        if 0 <= file < self.paths.count and self.descriptors[file] > 0:
            close(self.descriptors[file] - 1)
            shared_store(&self.descriptors[file], CLOSED)
            shared_add(&self.open_now, -1)

    def close(self, const int64_t[:] files=None):
        """Close `files`, or all files. No thread may be reading them. A pattern that keeps them open gets them."""
        cdef int64_t i
        if files is None and self.pattern is not None and self.pattern.keeps_open and self.open_now:
            memcpy(&self.pattern.kept[0], self.descriptors, self.paths.count * sizeof(int32_t))
            memset(self.descriptors, CLOSED, self.paths.count * sizeof(int32_t))
            self.open_now = 0
        with nogil:
            if files is not None:
                for i in range(files.shape[0]):
                    self.close_file(files[i])
            elif self.open_now:
                for i in range(self.paths.count):
                    self.close_file(i)

    def stop(self):
        """Make every read, now and later, end with an error at its next request."""
        shared_store(&self.stopped, 1)
