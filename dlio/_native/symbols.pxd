"""Finds the C functions of a library that lies inside another package's extension."""

from libc.stdint cimport uintptr_t


cdef inline uintptr_t address_of(library, str name) except? 0:
    # Return 0 if `library`, a `ctypes.CDLL` or None, has no such function.
    import ctypes

    return ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value or 0
