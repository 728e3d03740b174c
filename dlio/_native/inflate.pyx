"""Decompresses zlib data into a given buffer without the GIL, with the libdeflate that is inside the deflate package.

On whole chunks, libdeflate is 1.2 to 3.7 times as fast as ISA-L, which dlio uses for streams. The package's Python
interface returns new bytes, and needs the GIL for each chunk. So libdeflate's own C functions are looked up in the
package's extension. With a build that hides them, ISA-L is called through Python.
"""

import ctypes
import logging

from deflate import _deflate
from isal import igzip_lib

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from dlio._native.symbols cimport address_of

ctypedef void* (*Create)() noexcept nogil
ctypedef void (*Free)(void*) noexcept nogil
ctypedef int (*Inflate)(void*, const void*, size_t, void*, size_t, size_t*, size_t*) noexcept nogil

_library = ctypes.CDLL(_deflate.__file__)

cdef Create create = <Create>address_of(_library, "libdeflate_alloc_decompressor")
cdef Free release = <Free>address_of(_library, "libdeflate_free_decompressor")
cdef Inflate inflate_whole = <Inflate>address_of(_library, "libdeflate_zlib_decompress_ex")
cdef bint has_c_functions = create != NULL and release != NULL and inflate_whole != NULL

HAS_C_FUNCTIONS = has_c_functions
if not HAS_C_FUNCTIONS:
    logging.getLogger("dlio").warning("This build of deflate hides its C functions, so decoding is slower.")


cdef int64_t inflate_in_python(const uint8_t* data, int64_t size, uint8_t* out, int64_t room) noexcept with gil:
    cdef bytes inflated
    try:
        inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
        inflated = inflater.decompress(PyMemoryView_FromMemory(<char*>data, size, PyBUF_READ), room + 1)
    except igzip_lib.IsalError:
        return -1
    if not inflater.eof or len(inflated) > room:
        return -1
    memcpy(out, <const char*>inflated, len(inflated))
    return len(inflated)


cdef int64_t inflate_zlib(const uint8_t* data, int64_t size, uint8_t* out, int64_t room) noexcept nogil:
    # Return the bytes written, or -1 if the data is damaged or needs more than `room`.
    cdef size_t used, written
    cdef void* decompressor = create() if has_c_functions else NULL
    if not decompressor:
        return inflate_in_python(data, size, out, room)
    cdef int failure = inflate_whole(decompressor, data, size, out, room, &used, &written)
    release(decompressor)
    return -1 if failure else <int64_t>written


def decompress(const uint8_t[::1] data, uint8_t[::1] out, bint through_python=False):
    """Return the bytes written to `out`, or -1 if the data is damaged or does not fit."""
    if through_python:
        return inflate_in_python(&data[0], data.shape[0], &out[0], out.shape[0])
    return inflate_zlib(&data[0], data.shape[0], &out[0], out.shape[0])
