"""Returns freed memory to the kernel. glibc would keep it in the freeing thread's arena, where no other can use it."""

cdef extern from * nogil:
    """
    #include <malloc.h>
    #ifndef __GLIBC__
    #define malloc_trim(pad) 0
    #endif
    """
    int malloc_trim(size_t pad)


def release_freed():
    with nogil:
        malloc_trim(0)
