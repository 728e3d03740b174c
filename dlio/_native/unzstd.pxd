from libc.stdint cimport int64_t, uint8_t


cdef void* new_zstd_context() noexcept nogil
cdef void free_zstd_context(void* context) noexcept nogil
cdef bint expand_zstd(void* context, const uint8_t* data, int64_t stored, uint8_t* out, int64_t size) noexcept nogil
