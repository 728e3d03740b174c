from libc.stdint cimport int64_t

cdef extern from *:
    """
    #define shared_load(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define shared_store(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
    #define shared_add(p, v) __atomic_add_fetch(p, v, __ATOMIC_RELAXED)
    #define shared_swap(p, before, after) __sync_bool_compare_and_swap(p, before, after)
    """
    int64_t shared_load(void* p) nogil
    void shared_store(void* p, int64_t value) nogil
    int64_t shared_add(void* p, int64_t value) nogil
    bint shared_swap(void* p, int64_t before, int64_t after) nogil
