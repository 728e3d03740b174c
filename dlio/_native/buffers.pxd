cimport cython
from libc.stdint cimport uint8_t

cdef enum:
    MOST_IDLE = 256  # the most idle blocks that a pool keeps
    ANY_CORE = -1


cdef struct Block:
    uint8_t* start
    size_t size
    int core  # that it was last leased for, or ANY_CORE


@cython.final
cdef class Pool:
    cdef Block[MOST_IDLE] idle
    cdef int idle_count
    cdef size_t leased_bytes, most_bytes
    cdef bint closed, leaves_spare

    cdef Block lease(self, size_t size, size_t alignment, size_t usual_size, int core) noexcept nogil
    cdef void adopt_spare(self, size_t size) noexcept nogil
    cdef bint keep(self, Block block) noexcept nogil
    cdef void give_back(self, Block* block) noexcept nogil
    cdef as_array(self, Block* block, size_t size)
    cdef int best_idle(self, size_t size, size_t largest, int core) noexcept nogil
    cdef Block reuse(self, size_t size, size_t usual_size, int core, size_t* wanted) noexcept nogil
    cdef void trim(self, size_t room) noexcept nogil
    cdef void drop_idle(self, bint leave_spare) noexcept nogil
    cdef void empty(self) noexcept nogil


cdef new_table(Py_ssize_t rows, Py_ssize_t columns)
