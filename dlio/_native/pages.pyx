"""The page cache: dropping files from it, seeing what it holds, and what it takes to read past it."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t
from posix.fcntl cimport O_NONBLOCK, O_RDONLY, open as open_file
from posix.mman cimport MAP_FAILED, MAP_PRIVATE, PROT_READ, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport _SC_PAGESIZE, close, fdatasync, sysconf

from dlio._native.paths cimport PATH_BYTES, Paths

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC
        POSIX_FADV_DONTNEED
    int posix_fadvise(int fd, long offset, long length, int advice)

cdef extern from "<sys/mman.h>" nogil:
    int mincore(void* start, size_t length, uint8_t* pages)

cdef extern from * nogil:
    """
    #include <sys/syscall.h>
    /* statx by its offsets, since the C libraries of many clusters are older than STATX_DIOALIGN. */
    static int stated_alignment(int fd) {
    #ifdef SYS_statx
        uint32_t status[64] = {0};
        if (!syscall(SYS_statx, fd, "", 0x1000, 0x2000, status) && status[0] & 0x2000)
            return status[39] && status[38] > status[39] ? status[38] : status[39];
    #endif
        return -1;
    }
    """
    int stated_alignment(int fd)

cdef enum:
    RUN_PAGES = 256  # looked at in one call
    MOST_RUNS = 256  # of one file; a larger one is sampled evenly
    BEYOND_PAGES = 1048576  # so far past a file's end, no page is cached, however large its folios
    FAILED = -2

REFUSED = FAILED

cdef int64_t page_bytes = sysconf(_SC_PAGESIZE)


cdef int count_resident(int fd, int64_t first, int64_t count) noexcept nogil:
    cdef uint8_t[RUN_PAGES] pages
    cdef void* start = mmap(NULL, count * page_bytes, PROT_READ, MAP_PRIVATE, fd, first * page_bytes)
    cdef int resident = 0
    if start == MAP_FAILED:
        return -1
    if mincore(start, count * page_bytes, pages):
        resident = -1
    else:
        for i in range(count):
            resident += pages[i] & 1
    munmap(start, count * page_bytes)
    return resident


cdef double resident_share(int fd) noexcept nogil:
    # Negative where it cannot be known.
    cdef struct_stat status
    cdef int64_t pages, runs, run, first, count, seen = 0, resident = 0
    cdef int found
    if fstat(fd, &status):
        return -1
    pages = (status.st_size + page_bytes - 1) // page_bytes
    runs = (pages + RUN_PAGES - 1) // RUN_PAGES
    for run in range(min(runs, <int64_t>MOST_RUNS)):
        first = run * max(runs, <int64_t>MOST_RUNS) // MOST_RUNS * RUN_PAGES
        count = min(pages - first, <int64_t>RUN_PAGES)
        found = count_resident(fd, first, count)
        if found < 0:
            return -1
        seen, resident = seen + count, resident + found
    # To a user who may not write to a file, the kernel says that every page is resident, even one past its end.
    if resident and resident == seen and count_resident(fd, pages + BEYOND_PAGES, 1):
        return -1
    return resident / <double>seen if seen else 0


cdef double drop(int fd) noexcept nogil:
    return FAILED if posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) else resident_share(fd)


cdef int open_quietly(Paths paths, int64_t file) noexcept nogil:
    cdef char[PATH_BYTES] path
    return open_file(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) if paths.spell(file, path) else -1


def residency(Paths paths not None, const int64_t[:] files):
    """Return the share of each of `files` that is in the page cache, or a negative number where the kernel hides it."""
    result = np.empty(files.shape[0])
    cdef double[::1] shares = result
    cdef Py_ssize_t i
    cdef int fd
    with nogil:
        for i in range(files.shape[0]):
            fd, shares[i] = open_quietly(paths, files[i]), -1
            if fd >= 0:
                shares[i] = resident_share(fd)
                close(fd)
    return result


def evict(Paths paths not None, const int64_t[:] files):
    """Drop `files` from the page cache. Return their `residency` afterwards, or REFUSED."""
    result = np.empty(files.shape[0])
    cdef double[::1] shares = result
    cdef Py_ssize_t i
    cdef int fd
    with nogil:
        for i in range(files.shape[0]):
            fd = open_quietly(paths, files[i])
            shares[i] = drop(fd) if fd >= 0 else FAILED
            # The kernel keeps dirty pages, whatever the advice. A sync flushes the device, even for a clean file.
            if fd >= 0 and shares[i]:
                fdatasync(fd)
                shares[i] = drop(fd)
            if fd >= 0:
                close(fd)
    return result


def direct_alignment(int fd):
    """Return the block that O_DIRECT reads of a file need: 0 if it has none, and None if the kernel does not say."""
    cdef int stated = stated_alignment(fd)
    return None if stated < 0 else stated
