"""Flushes and evicts the page cache, measures how much of some files it holds, and finds holes and O_DIRECT alignment.
"""

import os

import numpy as np

from libc.errno cimport ENXIO, errno
from libc.stdint cimport int64_t, uint8_t
from posix.fcntl cimport O_NONBLOCK, O_RDONLY, open as open_file
from posix.mman cimport MAP_FAILED, MAP_PRIVATE, PROT_READ, mmap, munmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport _SC_PAGESIZE, close, fdatasync, lseek, sysconf

from dlio._native.paths cimport PATH_BYTES, Paths

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC
        POSIX_FADV_DONTNEED
    int posix_fadvise(int fd, long offset, long length, int advice)

cdef extern from "<unistd.h>" nogil:
    int syncfs(int fd)

cdef extern from "<sys/mman.h>" nogil:
    int mincore(void* start, size_t length, uint8_t* pages)

cdef extern from * nogil:
    """
    #include <sys/syscall.h>
    /* struct statx is read by offset, since the C libraries of many clusters are older than STATX_DIOALIGN. */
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

cdef extern from "<unistd.h>":
    enum:
        SEEK_DATA
        SEEK_HOLE

cdef extern from * nogil:
    """
    #include <linux/fiemap.h>
    #include <sys/ioctl.h>
    /* Return how many of a file's first `size` bytes lie in extents that hold data, or -1 if the kernel cannot say. */
    static int64_t bytes_in_extents(int fd, uint64_t size) {
        enum { AT_ONCE = 64 };
        uint64_t room[(sizeof(struct fiemap) + AT_ONCE * sizeof(struct fiemap_extent)) / 8];
        struct fiemap *map = (struct fiemap *)room;
        uint64_t position = 0, written = 0;
        uint32_t flags = 0;
        while (position < size) {
            *map = (struct fiemap){
                .fm_start = position, .fm_length = size - position, .fm_flags = flags, .fm_extent_count = AT_ONCE
            };
            if (ioctl(fd, _IOWR('f', 11, struct fiemap), map)) return -1; /* FS_IOC_FIEMAP */
            for (uint32_t i = 0; i < map->fm_mapped_extents; i++) {
                struct fiemap_extent *extent = &map->fm_extents[i];
                uint64_t start = extent->fe_logical > position ? extent->fe_logical : position;
                uint64_t end = extent->fe_logical + extent->fe_length;
                int unwritten = extent->fe_flags & FIEMAP_EXTENT_UNWRITTEN;
                if (unwritten && !flags) { /* its data may still be on its way to the disk */
                    flags = FIEMAP_FLAG_SYNC;
                    map->fm_mapped_extents = AT_ONCE;
                    break;
                }
                if (end <= start || start >= size) return -1;
                position = end < size ? end : size;
                if (!unwritten) written += position - start;
            }
            if (map->fm_mapped_extents < AT_ONCE) break;
        }
        return written;
    }

    /* Reconfiguring a mount with no option changes nothing, but the kernel forgets its files that are not in use. */
    static int reconfigure(const char* mount_point) {
        enum { FSCONFIG_CALL = 431, FSPICK_CALL = 433, CLOSE_ON_EXEC = 1, RECONFIGURE = 7 };
        int fd = (int)syscall(FSPICK_CALL, AT_FDCWD, mount_point, CLOSE_ON_EXEC);
        if (fd < 0) return 0;
        int done = !syscall(FSCONFIG_CALL, fd, RECONFIGURE, NULL, NULL, 0);
        close(fd);
        return done;
    }
    """
    int64_t bytes_in_extents(int fd, int64_t size)
    bint reconfigure(const char* mount_point)

cdef enum:
    RUN_PAGES = 256  # how many pages one call of mincore looks at
    MOST_RUNS = 256  # for one file; a larger file is sampled evenly
    BEYOND_PAGES = 1048576  # this far past a file's end no page can be cached, even with large folios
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
    # Return the fraction of the file that is cached, or a negative number if that cannot be known.
    cdef struct_stat status
    cdef int64_t pages, runs, run, first, count
    cdef int64_t seen = 0
    cdef int64_t resident = 0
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
        seen += count
        resident += found
    # For a user who may not write to the file, the kernel reports every page as resident. A page past the file's end
    # exposes that.
    if resident and resident == seen and count_resident(fd, pages + BEYOND_PAGES, 1):
        return -1
    return resident / <double>seen if seen else 0


cdef double drop(int fd) noexcept nogil:
    return FAILED if posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) else resident_share(fd)


cdef double flush_and_drop(int fd) noexcept nogil:
    # The kernel does not drop dirty pages. Sync only if some are left, because a sync flushes the device even for a
    # clean file.
    if not drop(fd):
        return 0
    fdatasync(fd)
    return drop(fd)


cdef int64_t bytes_between_holes(int fd, int64_t size) noexcept nogil:
    cdef int64_t start
    cdef int64_t end = 0
    cdef int64_t written = 0
    while end < size:
        start = lseek(fd, end, SEEK_DATA)
        if start < 0:
            return written if errno == ENXIO else -1
        end = lseek(fd, start, SEEK_HOLE)
        if end <= start:
            return -1
        written += end - start
    return min(written, size)


cdef double unwritten_share(int fd, bint local) noexcept nogil:
    # Return the fraction of the file that was never written, or a negative number if that cannot be known. Extents are
    # asked first, because lseek counts any cached page as data.
    cdef struct_stat status
    cdef int64_t written
    if fstat(fd, &status):
        return -1
    if not status.st_size:
        return 0
    written = bytes_in_extents(fd, status.st_size) if local else -1
    if written < 0:
        written = bytes_between_holes(fd, status.st_size)
        if written == status.st_size and status.st_blocks * 512 < written // 2:
            return -1  # the file is compressed, or its file system hides holes, as NFS does before 4.2
    return 1 - written / <double>status.st_size if written >= 0 else -1


cdef int open_quietly(Paths paths, int64_t file) noexcept nogil:
    cdef char[PATH_BYTES] path
    return open_file(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) if paths.spell(file, path) else -1


cdef visit(Paths paths, const int64_t[:] files, bint evicts, bint finds_holes, bint local):
    result = np.full((2, files.shape[0]), -1.0)
    cdef double[:, ::1] shares = result
    cdef Py_ssize_t i
    cdef int fd
    with nogil:
        for i in range(files.shape[0]):
            fd = open_quietly(paths, files[i])
            if fd < 0:
                shares[0, i] = FAILED if evicts else -1
                continue
            shares[0, i] = flush_and_drop(fd) if evicts else resident_share(fd)
            if finds_holes:
                shares[1, i] = unwritten_share(fd, local)
            close(fd)
    return result


def residency(Paths paths not None, const int64_t[:] files):
    """Return the share of each of `files` that is in the page cache, or a negative number where the kernel hides it."""
    return visit(paths, files, False, False, False)[0]


def evict(Paths paths not None, const int64_t[:] files):
    """Drop `files` from the page cache. Return their `residency` afterwards, or REFUSED."""
    return visit(paths, files, True, False, False)[0]


def survey(Paths paths not None, const int64_t[:] files, *, bint evicts, bint local):
    """Return two rows: what `evict` or `residency` gives, and the share of each file that was never written.

    The latter is negative where it cannot be known. Only a `local` file system is asked for its extents.
    """
    return visit(paths, files, evicts, True, local)


def forget_files(str mount_point):
    """Make the kernel drop a mount's cached files that are not in use. Return whether it did, which needs root."""
    cdef bytes encoded = os.fsencode(mount_point)
    cdef const char* path = encoded
    cdef bint done
    with nogil:
        done = reconfigure(path)
    return done


def direct_alignment(int fd):
    """Return the alignment that O_DIRECT needs for a file: 0 if it is unsupported, None if the kernel does not say."""
    cdef int stated = stated_alignment(fd)
    return None if stated < 0 else stated


def sync_file_system(int fd):
    """Write out everything that this host has cached for the file system that holds `fd`."""
    cdef int failure
    with nogil:
        failure = errno if syncfs(fd) else 0
    if failure:
        raise OSError(failure, os.strerror(failure))
