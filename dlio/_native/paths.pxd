from libc.stdint cimport int64_t
from posix.stat cimport struct_stat

cdef enum:
    PATH_BYTES = 4096


cdef class Paths:
    cdef readonly int64_t count
    cdef readonly bint checked  # whether `expected` is set, so that `changed` has something to compare
    cdef const int64_t[:] expected  # each file's fingerprint, or its size where `newest_ns` is set
    cdef public object objects  # for an object store: the sizes and versions that its responses must match
    cdef int64_t newest_ns
    cdef bint inodes_vary

    cdef bint spell(self, int64_t file, char* out) noexcept nogil
    cdef void prefetch(self, int64_t next_file, int64_t later_file) noexcept nogil
    cdef bint changed(self, int64_t file, int fd) noexcept nogil
    cdef bint differs(self, int64_t file, const struct_stat* status) noexcept nogil
