"""A dataset's file names, without a Python object for each, and their sizes."""

import os

import numpy as np

from libc.errno cimport EINTR, ENAMETOOLONG, errno
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy
from posix.fcntl cimport O_CREAT, O_EXCL, O_WRONLY, open as open_file
from posix.stat cimport stat, struct_stat
from posix.unistd cimport close, write

cdef extern from "<unistd.h>" nogil:
    int syncfs(int fd)

cdef extern from "<string.h>" nogil:
    char* stpcpy(char* out, const char* text)

cdef extern from "<fcntl.h>":
    enum:
        O_CLOEXEC


cdef int create_file(const char* path, const uint8_t* data, int64_t length) noexcept nogil:
    # Return 0 or an errno.
    cdef int failure = 0, fd = open_file(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0o666)
    cdef int64_t written
    if fd < 0:
        return errno
    while length and not failure:
        written = write(fd, data, length)
        if written >= 0:
            data, length = data + written, length - written
        elif errno != EINTR:
            failure = errno
    return errno if close(fd) and not failure else failure


cdef inline char* put_digits(char* out, unsigned long long number, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count - 1, -1, -1):
        out[i], number = <char>(48 + number % 10), number // 10
    return out + count


cdef class Paths:
    """A sequence of paths that kernels can spell without the GIL."""

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        # Write the path to `out`, which holds PATH_BYTES. Return whether it fits.
        return False

    def __len__(self):
        return self.count

    def __iter__(self):
        return map(self.__getitem__, range(self.count))

    def __getitem__(self, int64_t file):
        cdef char[PATH_BYTES] path
        if not 0 <= file < self.count:
            raise IndexError(file)
        if not self.spell(file, path):
            raise OSError(ENAMETOOLONG, os.strerror(ENAMETOOLONG))
        return os.fsdecode(<bytes>path)

    def sizes(self, const int64_t[:] files):
        """Return the size of each of `files`, or the negated errno where it cannot be had."""
        result = np.empty(files.shape[0], np.int64)
        cdef int64_t[::1] out = result
        cdef char[PATH_BYTES] path
        cdef struct_stat status
        cdef Py_ssize_t i
        with nogil:
            for i in range(files.shape[0]):
                if not self.spell(files[i], path):
                    out[i] = -ENAMETOOLONG
                else:
                    out[i] = -errno if stat(path, &status) else status.st_size
        return result

    def create(self, const int64_t[:] files, const uint8_t[::1] data, const int64_t[:] bounds):
        """Make new `files`, each of `data` between two `bounds`. An OSError names the first that fails."""
        cdef char[PATH_BYTES] path
        cdef Py_ssize_t i
        cdef int failure = 0
        if bounds.shape[0] != files.shape[0] + 1 or (np.diff(bounds, prepend=0, append=data.shape[0]) < 0).any():
            raise ValueError("the bounds do not fit the files or the data")
        with nogil:
            for i in range(files.shape[0]):
                failure = ENAMETOOLONG
                if self.spell(files[i], path):
                    failure = create_file(path, &data[bounds[i]], bounds[i + 1] - bounds[i])
                if failure:
                    break
        if failure:
            raise OSError(failure, os.strerror(failure), self[files[i]])


cdef class ListedPaths(Paths):
    """Paths that were found by listing, packed end to end."""

    cdef bytes packed
    cdef const char* text
    cdef const int64_t[::1] starts

    def __init__(self, paths):
        encoded = [os.fsencode(path) + b"\0" for path in paths]
        self.count, self.packed = len(encoded), b"".join(encoded)
        self.text = self.packed
        self.starts = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        if not 0 <= file < self.count or self.starts[file + 1] - self.starts[file] > PATH_BYTES:
            return False
        memcpy(out, self.text + self.starts[file], self.starts[file + 1] - self.starts[file])
        return True


cdef class NumberedPaths(Paths):
    """The first `count` of `<folder>/[<i mod subfolders>/]<prefix>_<i>_of_<total><suffix>`, numbers padded."""

    cdef tuple owners
    cdef const char* folder
    cdef const char* prefix
    cdef const char* ending
    cdef int64_t subfolders, digits, subfolder_digits, length

    def __init__(self, folder, prefix, suffix, total, subfolders, count):
        self.count, self.subfolders, self.digits = count, subfolders, len(str(total))
        self.subfolder_digits = len(str(subfolders)) if subfolders > 1 else 0
        parts = f"{folder}/", f"{'/' * (subfolders > 1)}{prefix}_", f"_of_{total}{suffix}"
        self.owners = tuple(map(os.fsencode, parts))
        self.folder, self.prefix, self.ending = self.owners[0], self.owners[1], self.owners[2]
        self.length = sum(map(len, self.owners)) + self.subfolder_digits + self.digits

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        # snprintf takes 250 ns, and a trace spells a path for each open and each read.
        if self.length >= PATH_BYTES:
            return False
        out = put_digits(stpcpy(out, self.folder), file % max(self.subfolders, 1), self.subfolder_digits)
        stpcpy(put_digits(stpcpy(out, self.prefix), file, self.digits), self.ending)
        return True


def sync_file_system(int fd):
    """Write out everything that this host has cached for the file system that holds `fd`."""
    cdef int failure
    with nogil:
        failure = errno if syncfs(fd) else 0
    if failure:
        raise OSError(failure, os.strerror(failure))
