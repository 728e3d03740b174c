"""Decompresses Zstandard into a given buffer without the GIL, with the libzstd that is inside the zstandard package.

The package's Python interface needs the GIL for each call, which takes longer than a small page does. So libzstd's own
functions are looked up in the package's extension for cffi. If a build hides them, no context can be had here.
"""

import ctypes
import logging
from importlib.util import find_spec

from libc.stdint cimport int64_t, uint8_t

from dlio._native.symbols cimport address_of

ctypedef void* (*Create)() noexcept nogil
ctypedef size_t (*Free)(void*) noexcept nogil
ctypedef size_t (*Decompress)(void*, void*, size_t, const void*, size_t) noexcept nogil

_extension = find_spec("zstandard._cffi")
_library = ctypes.CDLL(_extension.origin) if _extension else None

cdef Create create = <Create>address_of(_library, "ZSTD_createDCtx")
cdef Free release = <Free>address_of(_library, "ZSTD_freeDCtx")
cdef Decompress decompress = <Decompress>address_of(_library, "ZSTD_decompressDCtx")
cdef bint has_c_functions = create != NULL and release != NULL and decompress != NULL

HAS_C_FUNCTIONS = has_c_functions
if not HAS_C_FUNCTIONS:
    logging.getLogger("dlio").warning("This build of zstandard hides its C functions, so decoding is slower.")


cdef void* new_zstd_context() noexcept nogil:
    # Return a context for one thread, or NULL.
    return create() if has_c_functions else NULL


cdef void free_zstd_context(void* context) noexcept nogil:
    if context:
        release(context)


cdef bint expand_zstd(void* context, const uint8_t* data, int64_t stored, uint8_t* out, int64_t size) noexcept nogil:
    # Return whether the data is sound frames that give exactly `size` bytes. An error's code is no such size.
    return decompress(context, out, size, data, stored) == <size_t>size
