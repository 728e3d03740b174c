cimport cython
from libc.stdint cimport int64_t

from dlio._native.locks cimport pthread_mutex_t
from dlio._native.paths cimport Paths


cdef struct Span:
    const char* name
    void* paths  # set for a call to the storage, and otherwise NULL
    int64_t track, began, ended, file
    int64_t offset, size  # the size is -1 if the span has none


@cython.final
cdef class Spans:
    cdef Span* ring
    cdef int64_t added, taken, rank, ranks
    cdef pthread_mutex_t mutex
    cdef dict held
    cdef public int64_t shift_ns
    cdef public bint closed

    cdef void add(self, Span* spans, int count) noexcept nogil
    cdef char* spell(self, char* at, const Span* span) noexcept nogil


@cython.final
cdef class Track:
    cdef Spans spans
    cdef Paths paths
    cdef int64_t number

    cdef void call(
        self, const char* name, int64_t slot, int64_t began, int64_t ended, int64_t file, int64_t offset, int64_t size
    ) noexcept nogil
    cdef void work(self, const char* name, int64_t began, int64_t ended) noexcept nogil
    cdef Span plain(self, const char* name, double began, double ended) noexcept
    cdef void step(self, double began, double arrived, double met, double stepped, double ended) noexcept
