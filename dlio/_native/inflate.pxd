from libc.stdint cimport int64_t, uint8_t


cdef int64_t work_bytes() noexcept nogil
cdef int64_t inflate_zlib(const uint8_t* data, int64_t size, uint8_t* out, int64_t room, void* work) noexcept nogil
