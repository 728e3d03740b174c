"""Batched positional reads: many requests for one release of the GIL, each counted, timed and throttled."""

import os

from dlio.errors import DlioError, damaged, failed

cimport cython
from libc.errno cimport EINTR, ENAMETOOLONG, errno
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.stdlib cimport calloc, free
from posix.fcntl cimport O_RDONLY, open as open_file
from posix.unistd cimport close, pread

from dlio._native.clock cimport nap_until, now_ns
from dlio._native.histogram cimport Histogram
from dlio._native.paths cimport PATH_BYTES, Paths
from dlio._native.tables cimport AT, FILE, LENGTH, OFFSET, ONCE, WIDTH

cdef extern from "<fcntl.h>":
    enum:
        O_CLOEXEC

cdef extern from *:
    """
    #define shared_load(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define shared_store(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
    #define shared_add(p, v) __atomic_add_fetch(p, v, __ATOMIC_RELAXED)
    #define shared_swap(p, before, after) __sync_bool_compare_and_swap(p, before, after)
    """
    int64_t shared_load(void* p) nogil
    void shared_store(void* p, int64_t value) nogil
    int64_t shared_add(void* p, int64_t value) nogil
    bint shared_swap(void* p, int64_t before, int64_t after) nogil

cdef enum:
    # A file's entry in the table of descriptors is its descriptor plus one, or one of these.
    CLOSED = 0
    OPENING = -1
    # Outcomes of a request, beside an errno.
    DONE = 0
    SHORT = -1
    STOPPED = -2

    LARGEST_READ = 0x7FFFF000  # Linux moves no more in one call


@cython.final
cdef class Meter:
    """What one thread read."""

    def __init__(self):
        self.reads = Histogram()

    def begin(self, int64_t file):
        """Note that a call on `file` is under way. The native reader does this itself."""
        self.file, self.since_ns = file, now_ns()

    def end(self):
        self.since_ns = 0

    def waiting(self):
        """Return the file and the seconds so far of the call under way. The seconds are 0 if there is none."""
        cdef int64_t since = shared_load(&self.since_ns)
        return self.file, (now_ns() - since) * 1e-9 if since else 0.0


@cython.final
cdef class Throttle:
    """Slower storage: each request takes `latency` longer, and all threads share one link of `bandwidth`."""

    def __init__(self, double latency, double bandwidth):
        self.latency_ns = <int64_t>(latency * 1e9)
        self.ns_per_byte = 1e9 / bandwidth if bandwidth else 0
        self.active = latency > 0 or bandwidth > 0

    cdef int64_t due_ns(self, int64_t began, int64_t took, int64_t length) noexcept nogil:
        cdef int64_t before, after = 0
        while self.ns_per_byte:
            before = shared_load(&self.link_free_ns)
            after = max(before, began + self.latency_ns) + <int64_t>(length * self.ns_per_byte)
            if shared_swap(&self.link_free_ns, before, after):
                break
        return max(after, began + took + self.latency_ns)

    def due(self, double began, double took, int64_t length):
        """Return when, by time.monotonic, a request that `began` then and really `took` so long may end."""
        return self.due_ns(<int64_t>(began * 1e9), <int64_t>(took * 1e9), length) * 1e-9


cdef class Reader:
    """Reads from a set of files, for any number of threads at once.

    A file stays open until `close`, while fewer than `most_open` are; beyond that it is opened for each request.
    """

    def __cinit__(self, Paths paths not None, int64_t transfer_size, Throttle throttle not None, int64_t most_open):
        self.paths, self.throttle, self.most_open = paths, throttle, most_open
        self.transfer_size = min(transfer_size or LARGEST_READ, <int64_t>LARGEST_READ)
        self.descriptors = <int32_t*>calloc(paths.count + 1, sizeof(int32_t))
        if not self.descriptors:
            raise MemoryError

    def __dealloc__(self):
        cdef int64_t file = 0
        while self.open_now:  # only where a thread was stuck when its engine closed
            if self.descriptors[file] > 0:
                close(self.descriptors[file] - 1)
                self.open_now -= 1
            file += 1
        free(self.descriptors)

    cdef int open_path(self, int64_t file, Meter meter) noexcept nogil:
        # Return a descriptor or a negated errno.
        cdef char[PATH_BYTES] path
        cdef int fd
        if not self.paths.spell(file, path):
            return -ENAMETOOLONG
        meter.since_ns = now_ns()
        while True:
            fd = open_file(path, O_RDONLY | O_CLOEXEC)
            if fd >= 0:
                meter.opens += 1
                return fd
            if errno != EINTR:
                return -errno

    cdef int descriptor(self, int64_t file, bint* once, Meter meter) noexcept nogil:
        cdef int32_t* entry = &self.descriptors[file]
        cdef int fd
        meter.file = file
        while not once[0]:
            fd = shared_load(entry)
            if fd > 0:
                return fd - 1
            if fd == OPENING:
                if shared_load(&self.stopped):
                    return -EINTR
                nap_until(now_ns() + 10000)
            elif shared_load(&self.open_now) >= self.most_open:
                once[0] = True
            elif shared_swap(entry, CLOSED, OPENING):
                fd = self.open_path(file, meter)
                shared_add(&self.open_now, fd >= 0)
                shared_store(entry, fd + 1 if fd >= 0 else CLOSED)
                return fd
        return self.open_path(file, meter)

    cdef int move(
        self, int fd, uint8_t* out, int64_t offset, int64_t length, Meter meter, int64_t* moved, int64_t* late,
    ) noexcept nogil:
        # `late` is how far the last throttled wait overran. The next is that much shorter, so overruns do not add up.
        cdef int64_t got, began, ended, due
        while moved[0] < length:
            if shared_load(&self.stopped):
                return STOPPED
            began = meter.since_ns = now_ns()
            got = pread(fd, out + moved[0], min(length - moved[0], self.transfer_size), offset + moved[0])
            if got < 0:
                if errno == EINTR:
                    continue
                return errno
            ended = now_ns()
            if self.throttle.active:
                due = self.throttle.due_ns(began - late[0], ended - began, got)
                while ended < due and not shared_load(&self.stopped):
                    nap_until(min(due, ended + 20000000))
                    ended = now_ns()
                late[0] = max(<int64_t>0, ended - due)
            meter.reads.record(ended - began)
            meter.bytes_read += got
            if got == 0:
                return SHORT
            moved[0] += got
        return DONE

    cdef bint read_one(self, int64_t file, uint8_t* out, int64_t offset, int64_t length, Meter meter) noexcept nogil:
        # For kernels that follow a chain through a file. Return whether it worked; `read` would say why not.
        cdef int64_t moved = 0, late = 0
        cdef bint once = False
        cdef int fd = self.descriptor(file, &once, meter) if 0 <= file < self.paths.count else -1
        cdef int outcome = self.move(fd, out, offset, length, meter, &moved, &late) if fd >= 0 else SHORT
        if once and fd >= 0:
            close(fd)
        meter.since_ns = 0
        return outcome == DONE

    def read(self, const int64_t[:, ::1] requests, uint8_t[::1] buffer, Meter meter not None):
        """Read every request, whole, into `buffer`."""
        cdef Py_ssize_t i
        cdef int64_t moved = 0, late = 0
        cdef int fd = 0, outcome = DONE
        cdef bint once
        if requests.shape[1] != WIDTH:
            raise ValueError("not a table of requests")
        for i in range(requests.shape[0]):
            if not (
                0 <= requests[i, FILE] < self.paths.count and requests[i, LENGTH] >= 0
                and 0 <= requests[i, AT] <= buffer.shape[0] - requests[i, LENGTH]
            ):
                raise ValueError(f"request {i} names no file or does not fit the buffer")
        with nogil:
            for i in range(requests.shape[0]):
                once, moved = requests[i, ONCE], 0
                fd = self.descriptor(requests[i, FILE], &once, meter)
                if fd < 0:
                    outcome = -fd
                    break
                outcome = self.move(
                    fd, &buffer[requests[i, AT]], requests[i, OFFSET], requests[i, LENGTH], meter, &moved, &late
                )
                if once:
                    close(fd)
                if outcome != DONE:
                    break
            meter.since_ns = 0
        if outcome == DONE:
            return
        path, offset = self.paths[requests[i, FILE]], requests[i, OFFSET] + moved
        if outcome == SHORT:
            raise damaged(path, offset, f"the file ends {requests[i, LENGTH] - moved} or more bytes too soon")
        if outcome == STOPPED:
            raise DlioError("reading was stopped")
        if fd < 0:
            raise failed("open", path, OSError(outcome, os.strerror(outcome)))
        raise failed("read", f"{path} at offset {offset}", OSError(outcome, os.strerror(outcome)))

    cdef void close_file(self, int64_t file) noexcept nogil:
        if 0 <= file < self.paths.count and self.descriptors[file] > 0:
            close(self.descriptors[file] - 1)
            shared_store(&self.descriptors[file], CLOSED)
            shared_add(&self.open_now, -1)

    def close(self, const int64_t[:] files=None):
        """Close `files`, or all of them. No thread may be reading those."""
        cdef int64_t i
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
