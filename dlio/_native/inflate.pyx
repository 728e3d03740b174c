"""Decompresses zlib data into a given buffer without the GIL, with the ISA-L that is inside the isal package.

The package's Python interface returns new bytes, and needs the GIL for each stream. So ISA-L's own C functions are
looked up in the package's extension. A build that hides them is called through Python, with the same results.

libdeflate was 0.76 times as fast on chunks of mostly literals, 1.1 to 1.3 times on numbers and text, and 2.9 on masks.
"""

import ctypes
import logging

import numpy as np
from isal import ISAL_MAJOR_VERSION, igzip_lib

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from dlio._native.symbols cimport address_of

cdef enum:
    HEADER_BYTES = 2
    TRAILER_BYTES = 4


cdef struct State:
    # The first fields of `struct inflate_state`, in version 2 of ISA-L's interface.
    uint8_t* next_out
    uint32_t avail_out
    uint32_t total_out
    const uint8_t* next_in
    uint64_t read_in
    uint32_t avail_in

ctypedef void (*Initialise)(State*) noexcept nogil
ctypedef int (*Inflate)(State*) noexcept nogil
ctypedef uint32_t (*Adler32)(uint32_t, const uint8_t*, uint64_t) noexcept nogil

_library = ctypes.CDLL(igzip_lib.__file__)

cdef Initialise initialise = <Initialise>address_of(_library, "isal_inflate_init")
cdef Inflate inflate_whole = <Inflate>address_of(_library, "isal_inflate_stateless")
cdef Adler32 adler32 = <Adler32>address_of(_library, "isal_adler32")
cdef bint has_c_functions = ISAL_MAJOR_VERSION == 2 and initialise and inflate_whole and adler32
# This object holds a whole `struct inflate_state`, so it is at least as large.
cdef int64_t state_bytes = igzip_lib.IgzipDecompressor.__basicsize__

HAS_C_FUNCTIONS = has_c_functions
if not HAS_C_FUNCTIONS:
    logging.getLogger("dlio").warning("This build of isal hides its C functions, so decoding is slower.")


cdef int64_t work_bytes() noexcept nogil:
    # Return how much memory `inflate_zlib` needs to work in.
    return state_bytes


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


cdef inline bint is_zlib_header(const uint8_t* data) noexcept nogil:
    # It must name DEFLATE with a window of up to 32 KiB and no dictionary, and be a multiple of 31.
    return data[0] & 0x8F == 8 and not data[1] & 0x20 and (data[0] << 8 | data[1]) % 31 == 0


cdef int64_t inflate_zlib(const uint8_t* data, int64_t size, uint8_t* out, int64_t room, void* work) noexcept nogil:
    # Return the bytes written, or -1 if the data is damaged or needs more than `room`.
    cdef State* state = <State*>work
    cdef const uint8_t* trailer
    cdef uint32_t stated
    if size < HEADER_BYTES + TRAILER_BYTES or not is_zlib_header(data):
        return -1
    if not has_c_functions or max(size, room) > UINT32_MAX:
        return inflate_in_python(data, size, out, room)
    initialise(state)
    state.next_in = data + HEADER_BYTES
    state.avail_in = size - HEADER_BYTES
    state.next_out = out
    state.avail_out = room
    if inflate_whole(state) or data + size - state.next_in < TRAILER_BYTES:
        return -1
    trailer = state.next_in
    stated = <uint32_t>trailer[0] << 24 | trailer[1] << 16 | trailer[2] << 8 | trailer[3]
    return state.next_out - out if adler32(1, out, state.next_out - out) == stated else -1


def decompress(const uint8_t[::1] data, uint8_t[::1] out, bint through_python=False):
    """Return the bytes written to `out`, or -1 if the data is damaged or does not fit."""
    cdef uint8_t[::1] work = np.empty(state_bytes, np.uint8)
    if through_python:
        return inflate_in_python(&data[0], data.shape[0], &out[0], out.shape[0])
    return inflate_zlib(&data[0], data.shape[0], &out[0], out.shape[0], &work[0])
