"""Holds a dataset's paths without a Python object for each, and checks that the files are still those indexed."""

import os
from array import array

import numpy as np

from dlio.errors import DlioError, failed

from cpython cimport array as arrays
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.errno cimport EINTR, ENAMETOOLONG, errno
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, strrchr
from posix.fcntl cimport O_CREAT, O_EXCL, O_WRONLY, open as open_file
from posix.stat cimport fstat, stat, struct_stat
from posix.unistd cimport close, write

from dlio._native.clock cimport now_ns
from dlio._native.varint cimport put_varint, take_varint

cdef extern from "Python.h":
    str PyUnicode_DecodeFSDefault(const char* text)
    bytes PyUnicode_EncodeFSDefault(str text)

cdef extern from "<string.h>" nogil:
    char* stpcpy(char* out, const char* text)

cdef extern from "<fcntl.h>":
    enum:
        O_CLOEXEC
        O_DIRECTORY
        O_PATH

cdef extern from "<sys/stat.h>" nogil:
    int fstatat(int folder, const char* name, struct_stat* status, int flags)

cdef extern from * nogil:
    """
    #include <sys/vfs.h>
    #define modified_ns(status) ((status)->st_mtim.tv_sec * 1000000000ULL + (status)->st_mtim.tv_nsec)
    #define changed_ns(status) ((status)->st_ctim.tv_sec * 1000000000LL + (status)->st_ctim.tv_nsec)
    /* FUSE, SMB, 9p and FAT may give a file a new inode number whenever the kernel has forgotten it. */
    static int invents_inodes(const char* path) {
        struct statfs system;
        if (statfs(path, &system)) return 0;
        switch ((unsigned)system.f_type) {
            case 0x65735546: case 0xFF534D42: case 0xFE534D42: case 0x01021997: case 0x4D44: case 0x2011BAB0: return 1;
        }
        return 0;
    }
    """
    uint64_t modified_ns(const struct_stat* status)
    int64_t changed_ns(const struct_stat* status)
    bint invents_inodes(const char* path)
    void __builtin_prefetch(const void* address)

cdef enum:
    INODE_BITS = 24  # the low bits of a fingerprint; the others stand for the size and the modification time
    SHORTEST_COPY = 4
    HASH_SLOTS = 1024


cdef inline uint32_t slot(const uint8_t* text) noexcept nogil:
    cdef uint32_t word
    memcpy(&word, text, SHORTEST_COPY)
    return <uint32_t>(word * 2654435761U) >> 22


cdef inline uint64_t mix(uint64_t value) noexcept nogil:
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL
    return value ^ value >> 31


cdef inline int64_t fingerprint(const struct_stat* status) noexcept nogil:
    # The device number is left out, because hosts that share a file system number it differently.
    cdef uint64_t content = mix(mix(status.st_size) + modified_ns(status))
    return content << INODE_BITS | mix(status.st_ino) >> (64 - INODE_BITS)


cdef struct LastFolder:
    char[PATH_BYTES] path
    Py_ssize_t length
    int fd  # -1 until a second file in a row lies in the folder


cdef int stat_near(LastFolder* last, const char* path, struct_stat* status) noexcept nogil:
    # Do as stat() does, but spare the kernel the walk to a folder that the last file was in too.
    cdef const char* slash = strrchr(path, b"/")
    cdef Py_ssize_t length = slash + 1 - path if slash and slash[1] else 0
    if length != last.length or memcmp(path, last.path, length):
        if last.fd >= 0:
            close(last.fd)
        memcpy(last.path, path, length)
        last.path[length] = 0
        last.length = length
        last.fd = -1
    elif length and last.fd < 0:
        last.fd = open_file(last.path, O_PATH | O_DIRECTORY | O_CLOEXEC)
    return stat(path, status) if last.fd < 0 else fstatat(last.fd, path + length, status, 0)


cdef int create_file(const char* path, const uint8_t* data, int64_t length, int64_t* times) noexcept nogil:
    # Return 0 or an errno. `times` gets the clock before the open, before the write and after the close.
    times[0] = now_ns()
    cdef int failure = 0
    cdef int fd = open_file(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0o666)
    cdef int64_t written
    if fd < 0:
        return errno
    times[1] = now_ns()
    while length and not failure:
        written = write(fd, data, length)
        if written >= 0:
            data += written
            length -= written
        elif errno != EINTR:
            failure = errno
    if close(fd) and not failure:
        return errno
    times[2] = now_ns()
    return failure


cdef inline char* put_digits(char* out, unsigned long long number, int64_t count) noexcept nogil:
    cdef int64_t i
    for i in range(count - 1, -1, -1):
        out[i] = <char>(48 + number % 10)
        number //= 10
    return out + count


cdef class Paths:
    """A sequence of paths that kernels can write out, with `spell`, without the GIL."""

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        # Write the path to `out`, which holds PATH_BYTES. Return whether it fits.
        return False

    cdef void prefetch(self, int64_t next_file, int64_t later_file) noexcept nogil:
        # Ask the CPU for the table entries of the next two files, which must exist. Copying a file's bytes evicts those
        # tables, and in shuffled order the misses would be a twentieth of the time of reading 8 KiB files.
        if self.checked:
            __builtin_prefetch(&self.expected[next_file])

    cdef bint changed(self, int64_t file, int fd) noexcept nogil:
        # Return whether the file behind `fd` differs from the one that was indexed. A stale handle counts as changed.
        cdef struct_stat status
        return self.checked and (fstat(fd, &status) != 0 or self.differs(file, &status))

    cdef bint differs(self, int64_t file, const struct_stat* status) noexcept nogil:
        cdef char[PATH_BYTES] path
        cdef uint64_t difference
        if not self.checked:
            return False
        if self.newest_ns:
            return status.st_size != self.expected[file] or changed_ns(status) > self.newest_ns
        difference = fingerprint(status) ^ self.expected[file]
        if difference == 0 or difference >> INODE_BITS:
            return difference != 0
        if not self.inodes_vary:
            self.inodes_vary = self.spell(file, path) and invents_inodes(path)
        return not self.inodes_vary

    def expect_fingerprints(self, const int64_t[:] fingerprints not None):
        """From now on, a file counts as changed if its inode, size or modification time is not what `stat` saw."""
        self.expect_sizes(fingerprints, 0)

    def expect_sizes(self, const int64_t[:] sizes not None, int64_t newest_ns):
        """From now on, a file counts as changed if its size differs or its status changed after `newest_ns`."""
        if sizes.shape[0] != self.count:
            raise ValueError("there must be one value for each file")
        self.expected = sizes
        self.newest_ns = newest_ns
        self.checked = True

    def changed_error(self, int64_t file):
        """Return the error for a file that is not the one that was indexed."""
        return DlioError(
            f"{self[file]} was replaced or changed after it was indexed, so its samples cannot be found in it. "
            "Run again when nothing is writing to the dataset."
        )

    def check(self, int64_t file, int fd=-1):
        """Raise unless `fd`, or without one the file now at its path, is the file that was indexed."""
        cdef char[PATH_BYTES] path
        cdef struct_stat status
        cdef int failure = ENAMETOOLONG
        if not 0 <= file < self.count:
            raise IndexError(file)
        if not self.checked:
            return
        with nogil:
            if fd >= 0:
                failure = errno if fstat(fd, &status) else 0
            elif self.spell(file, path):
                failure = errno if stat(path, &status) else 0
        if failure:
            raise failed("find", self[file], OSError(failure, os.strerror(failure)))
        if self.differs(file, &status):
            raise self.changed_error(file)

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
        return PyUnicode_DecodeFSDefault(path)

    def sizes(self, const int64_t[:] files):
        """Return the size of each of `files`, or the negated errno if its stat fails."""
        return self.stat(files)[0]

    def stat(self, const int64_t[:] files):
        """Return five rows for `files`: `sizes`, fingerprints, status change times in ns, inodes and devices."""
        result = np.zeros((5, files.shape[0]), np.int64)
        cdef int64_t[:, ::1] out = result
        cdef char[PATH_BYTES] path
        cdef struct_stat status
        cdef Py_ssize_t i
        cdef LastFolder last
        last.length = 0
        last.fd = -1
        with nogil:
            for i in range(files.shape[0]):
                if not self.spell(files[i], path):
                    out[0, i] = -ENAMETOOLONG
                elif stat_near(&last, path, &status):
                    out[0, i] = -errno
                else:
                    out[0, i] = status.st_size
                    out[1, i] = fingerprint(&status)
                    out[2, i] = changed_ns(&status)
                    out[3, i] = status.st_ino
                    out[4, i] = status.st_dev
            if last.fd >= 0:
                close(last.fd)
        return result

    def create(self, const int64_t[:] files, const uint8_t[::1] data, const int64_t[:] bounds):
        """Create `files`, where file i holds data[bounds[i]:bounds[i + 1]]. An OSError names the first that fails.

        Return a row of nanoseconds for each: when its open began, when its write began, and when it was closed.
        """
        times = np.zeros((files.shape[0], 3), np.int64)
        cdef int64_t[:, ::1] rows = times
        cdef char[PATH_BYTES] path
        cdef Py_ssize_t i
        cdef int failure = 0
        if bounds.shape[0] != files.shape[0] + 1 or (np.diff(bounds, prepend=0, append=data.shape[0]) < 0).any():
            raise ValueError("the bounds do not fit the files or the data")
        with nogil:
            for i in range(files.shape[0]):
                failure = ENAMETOOLONG
                if self.spell(files[i], path):
                    failure = create_file(path, &data[bounds[i]], bounds[i + 1] - bounds[i], &rows[i, 0])
                if failure:
                    break
        if failure:
            raise OSError(failure, os.strerror(failure), self[files[i]])
        return times


cdef class PathPacker:
    """Compresses paths to a few bytes each, as differences from a recent path that is stored whole: their model.

    A record starts with the distance back to its model. In a model itself the distance is 0, and a length and the text
    follow. Any other record has a series of steps: a length and that much literal text, then a length and an offset to
    copy from the model. A copy of length 0 ends the record.
    """

    cdef bytearray data
    cdef arrays.array starts
    cdef bytes model
    cdef Py_ssize_t model_start
    cdef uint16_t[HASH_SLOTS] places  # a hash table: where each run of SHORTEST_COPY bytes first lies in the model

    def __init__(self):
        self.data = bytearray()
        self.starts = array("q")

    def __len__(self):
        return len(self.starts)

    cdef Py_ssize_t shared_bytes(self, const uint8_t* text, Py_ssize_t length, Py_ssize_t offset) noexcept:
        cdef const uint8_t* model = self.model
        cdef Py_ssize_t count = 0
        cdef Py_ssize_t most = min(length, len(self.model) - offset) if offset >= 0 else 0
        while count + 8 <= most and not memcmp(text + count, model + offset + count, 8):
            count += 8
        while count < most and text[count] == model[offset + count]:
            count += 1
        return count

    cdef uint8_t* put_steps(self, uint8_t* out, const uint8_t* text, Py_ssize_t length) noexcept:
        cdef Py_ssize_t offset, count
        cdef Py_ssize_t at = 0
        cdef Py_ssize_t done = 0
        cdef Py_ssize_t best = 0
        cdef Py_ssize_t best_offset = 0
        while True:
            if at + SHORTEST_COPY <= length:
                best = 0
                for offset in (at, at + len(self.model) - length, <Py_ssize_t>self.places[slot(text + at)]):
                    count = self.shared_bytes(text + at, length - at, offset)
                    if count > best:
                        best = count
                        best_offset = offset
                if best < SHORTEST_COPY:
                    at += 1
                    continue
            else:
                at = length
                best = 0
            out = put_varint(out, at - done)
            memcpy(out, text + done, at - done)
            out = put_varint(out + at - done, best)
            if not best:
                return out
            out = put_varint(out, best_offset)
            at += best
            done = at

    cdef int put(self, const uint8_t* record, Py_ssize_t length) except -1:
        cdef Py_ssize_t start = len(self.data)
        PyByteArray_Resize(self.data, start + length)
        memcpy(PyByteArray_AS_STRING(self.data) + start, record, length)
        return 0

    cdef int append(self, const uint8_t* text, Py_ssize_t length) except -1:
        cdef uint8_t[3 * PATH_BYTES] record
        cdef uint8_t* end
        cdef Py_ssize_t at
        cdef int64_t start = len(self.data)
        # Keep the model until the records after it have taken twice its size. By then a closer one pays for itself.
        cdef bint keeps_model = self.model and length < PATH_BYTES and start - self.model_start < 3 * len(self.model)
        if keeps_model:
            end = self.put_steps(put_varint(record, start - self.model_start), text, length)
        else:
            end = put_varint(put_varint(record, 0), length)
        self.put(record, end - record)  # This raises once `finish` has lent the data, before `starts` can move.
        arrays.extend_buffer(self.starts, <char*>&start, 1)
        if keeps_model:
            return 0
        self.put(text, length)
        self.model = text[:length] if length < PATH_BYTES else None
        self.model_start = start
        for at in range(min(length, <Py_ssize_t>PATH_BYTES) - SHORTEST_COPY, -1, -1):
            self.places[slot(text + at)] = at
        return 0

    def add(self, path):
        cdef bytes text = PyUnicode_EncodeFSDefault(path) if type(path) is str else os.fsencode(path)
        self.append(text, len(text))

    def add_names(self, str prefix not None, bytes names not None):
        """Add `prefix` and a name, for each name that a NUL ends in `names`."""
        cdef bytes start = PyUnicode_EncodeFSDefault(prefix)
        cdef bytearray buffer = bytearray(start + names)
        cdef char* path = buffer
        cdef const char* name = names
        cdef const char* names_end = name + len(names)
        cdef const char* end = <const char*>memchr(name, 0, names_end - name)
        while end:
            memcpy(path + len(start), name, end - name)
            self.append(<const uint8_t*>path, len(start) + end - name)
            name = end + 1
            end = <const char*>memchr(name, 0, names_end - name)

    def finish(self):
        """Return the paths. Nothing can be added after this."""
        return ListedPaths.of(np.frombuffer(self.data, np.uint8), np.frombuffer(self.starts, np.int64))


cdef class ListedPaths(Paths):
    """Paths that were found by listing.

    `data` holds a `PathPacker`'s records, and `starts` each path's offset in it.
    """

    cdef readonly object data, starts
    cdef const uint8_t[::1] records
    cdef const int64_t[::1] record_starts

    def __init__(self, paths):
        cdef PathPacker packer = PathPacker()
        for path in paths:
            packer.add(path)
        self.hold(np.frombuffer(packer.data, np.uint8), np.frombuffer(packer.starts, np.int64))

    cdef hold(self, data, starts):
        self.records = data
        self.data = data
        self.record_starts = starts
        self.starts = starts
        self.count = len(starts)

    @staticmethod
    def of(data, starts):
        cdef ListedPaths paths = ListedPaths.__new__(ListedPaths)
        paths.hold(data, starts)
        return paths

    def chosen(self, files):
        """Return the paths that an array of numbers, a mask or a slice selects."""
        return ListedPaths.of(self.data, self.starts[files])

    cdef void prefetch(self, int64_t next_file, int64_t later_file) noexcept nogil:
        cdef int64_t start = self.record_starts[next_file]
        cdef int64_t line
        Paths.prefetch(self, next_file, later_file)
        __builtin_prefetch(&self.record_starts[later_file])
        for line in range(4):  # The record's model lies in the few cache lines before it.
            __builtin_prefetch(&self.records[max(start - 64 * line, <int64_t>0)])

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        cdef const uint8_t* at
        cdef const uint8_t* model
        cdef uint64_t length, distance
        if not 0 <= file < self.count:
            return False
        at = &self.records[self.record_starts[file]]
        model = at
        distance = take_varint(&at)
        model = model - distance + 1
        if take_varint(&model) >= PATH_BYTES:
            return False
        while True:
            length = take_varint(&at)
            memcpy(out, at, length)
            out += length
            at += length
            length = take_varint(&at) if distance else 0
            if not length:
                out[0] = 0
                return True
            memcpy(out, model + take_varint(&at), length)
            out += length


cdef class NumberedPaths(Paths):
    """The paths of a generated dataset: the first `count` of `<folder>/[<i mod
    subfolders>/]<prefix>_<i>_of_<total><suffix>`.

    Numbers are padded with zeros.
    """

    cdef tuple owners
    cdef const char* folder
    cdef const char* prefix
    cdef const char* ending
    cdef int64_t subfolders, digits, subfolder_digits, length

    def __init__(self, folder, prefix, suffix, total, subfolders, count):
        self.count = count
        self.subfolders = subfolders
        self.digits = len(str(total))
        self.subfolder_digits = len(str(subfolders)) if subfolders > 1 else 0
        separator = "/" if subfolders > 1 else ""
        parts = f"{folder}/", f"{separator}{prefix}_", f"_of_{total}{suffix}"
        self.owners = tuple(map(os.fsencode, parts))
        self.folder = self.owners[0]
        self.prefix = self.owners[1]
        self.ending = self.owners[2]
        self.length = sum(map(len, self.owners)) + self.subfolder_digits + self.digits

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        # This avoids snprintf, which takes 250 ns, because a trace writes out a path for each open and each read.
        if self.length >= PATH_BYTES:
            return False
        out = put_digits(stpcpy(out, self.folder), file % max(self.subfolders, 1), self.subfolder_digits)
        stpcpy(put_digits(stpcpy(out, self.prefix), file, self.digits), self.ending)
        return True
