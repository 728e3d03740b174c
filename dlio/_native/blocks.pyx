"""The blocks of a KV cache as files: their names, their bytes, and the calls that write them.

A block's bytes are a function of its hash. Its name is the hash followed by a seal, both in hexadecimal. The seal is a
function of the hash and of the cache's own key, so a name shows whether that cache made it.
"""

import os

import numpy as np

from dlio.errors import DamagedError

cimport cython
from libc.errno cimport EEXIST, EINTR, EINVAL, ENOENT, ENOSYS, EOPNOTSUPP, ESPIPE, errno
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdio cimport rename
from libc.string cimport memcpy, strcpy, strlen, strrchr
from posix.fcntl cimport O_CREAT, O_EXCL, O_WRONLY, open as open_file
from posix.stat cimport mkdir
from posix.unistd cimport close, fdatasync, fsync, ftruncate, pwrite

from dlio._native.clock cimport now_ns
from dlio._native.content cimport first_difference
from dlio._native.paths cimport PATH_BYTES, Paths
from dlio._native.prng cimport draw, fill_bytes
from dlio._native.tables cimport AT, FILE, LENGTH, OFFSET, WIDTH

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC
        O_DIRECT
        POSIX_FADV_DONTNEED
        SYNC_FILE_RANGE_WAIT_BEFORE
        SYNC_FILE_RANGE_WRITE
        SYNC_FILE_RANGE_WAIT_AFTER
    int posix_fadvise(int fd, long offset, long length, int advice)
    int sync_file_range(int fd, int64_t offset, int64_t length, unsigned int flags)

cdef extern from "block_bytes.h" nogil:
    enum:
        SEGMENT_BYTES
    void fill_segment(uint8_t* out, const uint8_t* pad, uint64_t mask)
    bint segment_differs(const uint8_t* data, const uint8_t* pad, uint64_t mask)

cdef enum:
    NAME_BYTES = 48  # what follows the folder: a subfolder, 32 digits, an extension and a zero

cdef uint8_t[SEGMENT_BYTES] pad
fill_bytes(pad, SEGMENT_BYTES, 0, 0, 0)


cdef char* put_hex(char* out, uint64_t number, int digits) noexcept nogil:
    # Write the first digits of the number's sixteen.
    cdef const char* hexadecimal = "0123456789abcdef"
    cdef int i
    for i in range(digits):
        out[i] = hexadecimal[number >> (60 - 4 * i) & 15]
    return out + digits


def hashes_of(uint64_t key, const uint64_t[:] ids not None):
    """Return a list with a hash for each of `ids`. Under one key, different ids have different hashes."""
    return [draw(key, ids[i]) for i in range(ids.shape[0])]


def seal_of(uint64_t key, uint64_t hash):
    """Return the number that follows a hash in its file's name."""
    return draw(key, hash)


cdef void put_bytes(uint8_t* out, int64_t length, uint64_t hash, int64_t offset) noexcept nogil:
    cdef uint8_t[SEGMENT_BYTES] segment
    cdef int64_t take, skip
    while length > 0:
        skip = offset % SEGMENT_BYTES
        take = min(length, SEGMENT_BYTES - skip)
        fill_segment(out if take == SEGMENT_BYTES else <uint8_t*>segment, pad, draw(hash, offset // SEGMENT_BYTES))
        if take < SEGMENT_BYTES:
            memcpy(out, segment + skip, take)
        out += take
        offset += take
        length -= take


def fill_block(uint8_t[::1] out not None, uint64_t hash, int64_t offset):
    """Fill `out` with a block's bytes from `offset` on."""
    if offset < 0:
        raise ValueError("the offset is negative")
    with nogil:
        put_bytes(&out[0], out.shape[0], hash, offset)


cdef int64_t first_wrong(const uint8_t* data, int64_t length, uint64_t hash, int64_t offset) noexcept nogil:
    # Return the offset in the block of the first wrong byte of `data`, or -1.
    cdef uint8_t[SEGMENT_BYTES] wanted
    cdef int64_t take, wrong
    while length > 0:
        take = min(length, SEGMENT_BYTES - offset % SEGMENT_BYTES)
        if take < SEGMENT_BYTES or segment_differs(data, pad, draw(hash, offset // SEGMENT_BYTES)):
            put_bytes(wanted, take, hash, offset)
            wrong = first_difference(data, wanted, take)
            if wrong >= 0:
                return offset + wrong
        data += take
        offset += take
        length -= take
    return -1


def wrong_offset(const uint8_t[::1] data not None, uint64_t hash):
    """Return where `data` first differs from a block's bytes, or -1."""
    cdef int64_t wrong
    with nogil:
        wrong = first_wrong(&data[0], data.shape[0], hash, 0)
    return wrong


@cython.final
cdef class BlockPaths(Paths):
    """The paths of the blocks that are in transit. For that time, `assign` gives each one a number."""

    cdef char[PATH_BYTES] folder  # with its final slash
    cdef uint64_t key
    cdef bint subfolders
    cdef uint64_t[::1] hashes
    cdef int64_t[::1] lengths

    def __init__(self, str folder not None, uint64_t key, int64_t count, *, bint subfolders):
        cdef bytes start = os.fsencode(folder) + b"/"
        if len(start) + NAME_BYTES > PATH_BYTES:
            raise ValueError("the folder's path is too long")
        strcpy(self.folder, start)
        self.key = key
        self.count = count
        self.subfolders = subfolders
        self.hashes = np.zeros(count, np.uint64)
        self.lengths = np.zeros(count, np.int64)
        self.expect_sizes(self.lengths, 2**62)  # A reader then checks each file's size as it opens it.

    cdef void spell_hash(self, uint64_t hash, const char* extension, char* out) noexcept nogil:
        cdef size_t length = strlen(self.folder)
        memcpy(out, self.folder, length)
        out += length
        if self.subfolders:
            out = put_hex(out, hash, 2)
            out[0] = b"/"
            out += 1
        strcpy(put_hex(put_hex(out, hash, 16), draw(self.key, hash), 16), extension)

    cdef bint spell(self, int64_t file, char* out) noexcept nogil:
        self.spell_hash(self.hashes[file], ".bin", out)
        return True

    cdef check_pieces(self, const int64_t[:, ::1] pieces):
        cdef Py_ssize_t i
        if pieces.shape[1] != WIDTH:
            raise ValueError("not a table of requests")
        for i in range(pieces.shape[0]):
            if not (
                0 <= pieces[i, FILE] < self.count and pieces[i, OFFSET] >= 0
                and 0 < pieces[i, LENGTH] <= self.lengths[pieces[i, FILE]] - pieces[i, OFFSET]
            ):
                raise ValueError(f"request {i} is not a part of a block")

    def path_of(self, uint64_t hash):
        cdef char[PATH_BYTES] path
        self.spell_hash(hash, ".bin", path)
        return os.fsdecode(<bytes>path)

    def assign(self, list files not None, list hashes not None, int64_t size):
        """Let each of `files` stand for the block with that hash and size."""
        cdef int64_t file
        for file, hash in zip(files, hashes, strict=True):
            if not 0 <= file < self.count:
                raise IndexError(file)
            self.hashes[file] = hash
            self.lengths[file] = size

    def hash_of(self, int64_t file):
        if not 0 <= file < self.count:
            raise IndexError(file)
        return self.hashes[file]

    def changed_error(self, int64_t file):
        return DamagedError(f"the block {self[file]} no longer has the {self.lengths[file]:,} bytes that were written.")

    def verify(self, const int64_t[:, ::1] pieces not None, const uint8_t[::1] buffer not None):
        """Raise unless each of a table of reads has brought the right bytes."""
        cdef Py_ssize_t i
        cdef int64_t file = 0
        cdef int64_t wrong = -1
        self.check_pieces(pieces)
        for i in range(pieces.shape[0]):
            if not 0 <= pieces[i, AT] <= buffer.shape[0] - pieces[i, LENGTH]:
                raise ValueError(f"request {i} is not in the buffer")
        with nogil:
            for i in range(pieces.shape[0]):
                file = pieces[i, FILE]
                wrong = first_wrong(&buffer[pieces[i, AT]], pieces[i, LENGTH], self.hashes[file], pieces[i, OFFSET])
                if wrong >= 0:
                    break
        if wrong >= 0:
            raise DamagedError(
                f"the block {self[file]} is corrupt at offset {wrong}: that byte is not the one that was written."
            )


@cython.final
cdef class BlockWriter:
    """Makes the files of blocks, one after another, for one thread.

    With a `block`, it writes with O_DIRECT in multiples of that. If it `renames`, a file has a temporary name until it
    is whole. If it `evicts`, it sends a file to the storage and drops it from the page cache.
    """

    cdef BlockPaths paths
    cdef int64_t block
    cdef bint renames, syncs, evicts
    cdef int fd
    cdef char[PATH_BYTES] path  # of the file that is open
    cdef readonly int64_t metadata_calls  # besides opens

    def __cinit__(self, BlockPaths paths not None, int64_t block, *, bint renames, bint syncs, bint evicts):
        self.fd = -1
        if block < 0 or block & (block - 1):
            raise ValueError("the block must be a power of two")
        self.paths = paths
        self.block = block
        self.renames = renames
        self.syncs = syncs
        self.evicts = evicts

    def close(self):
        """Close a file that was left unfinished."""
        if self.fd >= 0:
            with nogil:
                close(self.fd)
        self.fd = -1

    # Each of these steps returns 0 or an errno.

    cdef int make_subfolder(self) noexcept nogil:
        cdef char* slash = strrchr(self.path, b"/")
        slash[0] = 0
        cdef int failure = errno if mkdir(self.path, 0o777) and errno != EEXIST else 0
        slash[0] = b"/"
        self.metadata_calls += 2  # with the open that found no folder
        return failure

    cdef int create(self, int64_t file) noexcept nogil:
        cdef int failure
        cdef int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC | (O_DIRECT if self.block else 0)
        cdef bint may_lack_subfolder = self.paths.subfolders
        cdef const char* extension = ".bin"
        if self.renames:
            extension = ".tmp"
        self.paths.spell_hash(self.paths.hashes[file], extension, self.path)
        while True:
            self.fd = open_file(self.path, flags, 0o666)
            if self.fd >= 0:
                return 0
            if errno == ENOENT and may_lack_subfolder:
                may_lack_subfolder = False
                failure = self.make_subfolder()
                if failure:
                    return failure
            elif errno != EINTR:
                return errno

    cdef int put(self, const uint8_t* data, int64_t length, int64_t offset) noexcept nogil:
        cdef int64_t written
        while length:
            written = pwrite(self.fd, data, length, offset)
            if written >= 0:
                data += written
                offset += written
                length -= written
            elif errno != EINTR:
                return errno
        return 0

    cdef int send(self) noexcept nogil:
        # Only clean pages can be evicted. Unlike fsync, this commits no journal and flushes no device's cache.
        cdef int flags = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER
        if not sync_file_range(self.fd, 0, 0, flags):
            return 0
        if errno not in (ENOSYS, EINVAL, ESPIPE, EOPNOTSUPP):
            return errno
        return errno if fdatasync(self.fd) else 0

    cdef int finish(self, int64_t file, int64_t* times) noexcept nogil:
        cdef char[PATH_BYTES] final_path
        cdef int failure
        cdef int64_t size = self.paths.lengths[file]
        if self.block and size % self.block:
            self.metadata_calls += 1
            if ftruncate(self.fd, size):
                return errno
        if self.syncs:
            if fsync(self.fd):
                return errno
            times[3] = now_ns()
        elif self.evicts:
            failure = self.send()
            if failure:
                return failure
        if self.evicts:
            posix_fadvise(self.fd, 0, 0, POSIX_FADV_DONTNEED)
        failure = errno if close(self.fd) else 0
        self.fd = -1
        self.metadata_calls += 1 + self.renames
        if self.renames and not failure:
            self.paths.spell(file, final_path)
            failure = errno if rename(self.path, final_path) else 0
        if not self.syncs:
            times[2] = now_ns()
        return failure

    cdef int write_piece(self, const int64_t* piece, uint8_t* buffer, int64_t* times) noexcept nogil:
        cdef int64_t file = piece[FILE]
        cdef int64_t padded = piece[LENGTH] + (-piece[LENGTH] & (self.block - 1) if self.block else 0)
        cdef int failure
        put_bytes(buffer, padded, self.paths.hashes[file], piece[OFFSET])
        if not piece[OFFSET]:
            times[0] = now_ns()
            failure = self.create(file)
            if failure:
                return failure
        times[1] = now_ns()
        failure = self.put(buffer, padded, piece[OFFSET])
        times[2] = now_ns()
        if not failure and piece[OFFSET] + piece[LENGTH] == self.paths.lengths[file]:
            return self.finish(file, times)
        return failure

    def write(self, const int64_t[:, ::1] pieces not None, uint8_t[::1] buffer not None):
        """Make the bytes of each piece in `buffer`, and write them. A file's pieces must come in order.

        Return four times for each, in ns: before any open, before the write, after it, and after any fsync. Without an
        fsync, the write of a file's last piece lasts until the file is in its place.
        """
        cdef Py_ssize_t i
        cdef int failure = 0
        self.paths.check_pieces(pieces)
        for i in range(pieces.shape[0]):
            if pieces[i, LENGTH] > buffer.shape[0] & -(self.block or 1):
                raise ValueError(f"request {i} does not fit the buffer")
        result = np.zeros((pieces.shape[0], 4), np.int64)
        cdef int64_t[:, ::1] times = result
        with nogil:
            for i in range(pieces.shape[0]):
                failure = self.write_piece(&pieces[i, 0], &buffer[0], &times[i, 0])
                if failure:
                    break
        if failure:
            raise OSError(failure, os.strerror(failure), os.fsdecode(<bytes>self.path))
        return result
