cdef void sleep_until(int fd, int count) noexcept nogil
