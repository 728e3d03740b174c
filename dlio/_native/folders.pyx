"""Lists a folder without a Python object for each file. Those of `os.scandir` cost several times the kernel's work."""

import os

from libc.errno cimport ENAMETOOLONG, errno
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, strcmp, strlen
from posix.fcntl cimport AT_SYMLINK_NOFOLLOW
from posix.stat cimport S_ISDIR, S_ISLNK, S_ISREG, struct_stat

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR:
        pass

    struct dirent:
        unsigned char d_type
        char* d_name

    enum:
        DT_DIR
        DT_LNK
        DT_REG
        DT_UNKNOWN

    DIR* opendir(const char* path)
    dirent* readdir(DIR* stream)
    int dirfd(DIR* stream)
    int closedir(DIR* stream)

cdef extern from "<sys/stat.h>" nogil:
    int fstatat(int folder, const char* name, struct_stat* status, int flags)

cdef extern from * nogil:
    """
    #define clear_errno() (errno = 0)
    """
    void clear_errno()

cdef enum:
    # The flags of an entry. All but the first describe what a link leads to.
    IS_LINK = 1
    IS_IRREGULAR = 2
    IS_FOLDER = 4

cdef enum:
    MOST_ENTRIES = 1024  # of one call
    NAMES_BYTES = 1 << 16
    LONGEST_NAME = 4096  # with its NUL. Some network file systems go beyond NAME_MAX.

LINKED = IS_LINK
IRREGULAR = IS_IRREGULAR
FOLDER = IS_FOLDER


cdef uint8_t flags_of(int folder, const dirent* entry) noexcept nogil:
    cdef struct_stat status
    cdef uint8_t linked = IS_LINK if entry.d_type == DT_LNK else 0
    if entry.d_type == DT_UNKNOWN:
        if fstatat(folder, entry.d_name, &status, AT_SYMLINK_NOFOLLOW):
            return IS_IRREGULAR
        linked = IS_LINK if S_ISLNK(status.st_mode) else 0
    elif not linked:
        return 0 if entry.d_type == DT_REG else IS_FOLDER if entry.d_type == DT_DIR else IS_IRREGULAR
    if linked and fstatat(folder, entry.d_name, &status, 0):
        return linked | IS_IRREGULAR
    return linked | (0 if S_ISREG(status.st_mode) else IS_FOLDER if S_ISDIR(status.st_mode) else IS_IRREGULAR)


cdef class FolderReader:
    """Iterates over a folder's entries, many at a time: their names, each ended by a NUL, and a byte of flags for each.

    It raises OSError as `os.scandir` does.
    """

    cdef DIR* stream
    cdef char[NAMES_BYTES] names
    cdef uint8_t[MOST_ENTRIES] flags

    def __cinit__(self, folder):
        cdef bytes encoded = os.fsencode(folder)
        cdef const char* path = encoded
        cdef int failure
        with nogil:
            self.stream = opendir(path)
            failure = errno
        if not self.stream:
            raise OSError(failure, os.strerror(failure), folder)

    def close(self):
        if self.stream:
            closedir(self.stream)
            self.stream = NULL

    def __dealloc__(self):
        if self.stream:
            closedir(self.stream)

    def __iter__(self):
        return self

    def __next__(self):
        cdef const dirent* entry
        cdef Py_ssize_t length
        cdef Py_ssize_t count = 0
        cdef Py_ssize_t used = 0
        cdef int failure = 0
        with nogil:
            while self.stream and count < MOST_ENTRIES and used + LONGEST_NAME <= NAMES_BYTES:
                clear_errno()
                entry = readdir(self.stream)
                if not entry:
                    failure = errno
                    break
                if entry.d_name[0] == b"." and (not entry.d_name[1] or not strcmp(entry.d_name, "..")):
                    continue
                length = strlen(entry.d_name) + 1
                if length > LONGEST_NAME:
                    failure = ENAMETOOLONG
                    break
                memcpy(&self.names[used], entry.d_name, length)
                self.flags[count] = flags_of(dirfd(self.stream), entry)
                used += length
                count += 1
        if failure:
            raise OSError(failure, os.strerror(failure))
        if not count:
            raise StopIteration
        return self.names[:used], self.flags[:count]
