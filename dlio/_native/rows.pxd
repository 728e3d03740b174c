cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef enum:
    VARYING = -1


cdef struct Piece:
    uint8_t* data
    int64_t size


cdef inline Piece bytes_of(holder, bint to_write) except *:
    # Return the bytes of an array, which stay valid while that lives. After a large copy has emptied the CPU's caches,
    # a typed memoryview takes several microseconds.
    cdef Py_buffer view
    PyObject_GetBuffer(holder, &view, PyBUF_WRITABLE if to_write else PyBUF_SIMPLE)
    cdef Piece piece = Piece(<uint8_t*>view.buf, view.len)
    PyBuffer_Release(&view)
    return piece


cdef struct Column:
    # The bytes of a column are those of its pieces, end to end. A row may lie in several pieces.
    Piece* pieces
    int64_t piece_count
    int64_t width  # the bytes of each row, or VARYING
    # If set, row i has the bytes from bounds[i] to bounds[i + 1]. Under a fixed width, a row without any is null.
    const int64_t* bounds
    uint64_t null  # eight bytes that are repeated to fill a null row


@cython.final
cdef class Rows:
    cdef readonly object data
    cdef readonly int64_t count, size
    cdef const uint8_t* base  # of `data`
    cdef int64_t stride  # the bytes of each row, or VARYING
    cdef const int64_t* bounds  # where the stride varies: those that the rows would have end to end
    cdef const int64_t* starts  # the place of each row in `data`, or NULL if they lie end to end
    cdef bytes bounds_owner, starts_owner

    cdef hold(self, data)
    cdef int64_t offset_of(self, int64_t row) noexcept nogil
    cdef int64_t row_at(self, int64_t offset) noexcept nogil
    cdef void prefetch_range(self, int64_t start, int64_t end) noexcept nogil
    cdef bint copy_range(self, int64_t start, int64_t end, uint8_t* out) noexcept nogil


cdef Rows measured(Column* columns, Py_ssize_t column_count, int64_t count, int64_t size)
cdef bint put_off(Rows rows, const Column* columns, Py_ssize_t column_count, list holders, tables, take) except -1
cdef int fill(Rows rows, const Column* columns, Py_ssize_t count, int64_t alignment, list holders, take) except -1
