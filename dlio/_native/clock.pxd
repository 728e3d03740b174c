from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, TIMER_ABSTIME, clock_gettime, clock_nanosleep, timespec


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


cdef inline void nap_until(int64_t deadline_ns) noexcept nogil:
    # Sleep until the deadline, or until a signal arrives.
    cdef timespec time
    time.tv_sec = deadline_ns // 1000000000
    time.tv_nsec = deadline_ns % 1000000000
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL)
