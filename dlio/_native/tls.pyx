"""Receives from a socket of Python's `ssl` without the GIL, by calling the OpenSSL that `ssl` itself uses.

`SSLSocket.read` takes the GIL and makes two system calls for each record of 16 KiB, which is a fifth of a download's
CPU time. OpenSSL reports each connection that it makes to a callback, which is how this learns a socket's.
"""

import ctypes
import logging
import os

import _ssl

from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uint8_t

from dlio._native.clock cimport now_ns
from dlio._native.ranged_get cimport sleep_until
from dlio._native.symbols cimport address_of

cdef extern from *:
    """
    static __thread void* latest_connection;
    static void note_connection(void* parent, void* data, void* all_data, int index, long number, void* pointer) {
        latest_connection = parent;
    }
    """
    void* latest_connection
    void note_connection(void*, void*, void*, int, long, void*) nogil

cdef enum:
    # These are from OpenSSL's headers, and the same in 1.1.1 and 3.
    EX_INDEX_SSL = 0
    ERROR_WANT_READ = 2
    ERROR_WANT_WRITE = 3
    ERROR_SYSCALL = 5
    ERROR_ZERO_RETURN = 6

    RECORD_BYTES = 16384  # the most data in a record
    READ_AHEAD_BYTES = 98304  # OpenSSL often frees this buffer, and malloc would map a larger one anew each time.

ctypedef int (*NewIndex)(int, long, void*, void*, void*, void*) noexcept nogil
ctypedef int (*Read)(void*, void*, size_t, size_t*) noexcept nogil
ctypedef int (*GetError)(const void*, int) noexcept nogil
ctypedef int (*GetDescriptor)(const void*) noexcept nogil
ctypedef void (*SetFlag)(void*, int) noexcept nogil
ctypedef void (*SetSize)(void*, size_t) noexcept nogil
ctypedef void (*ClearErrors)() noexcept nogil

_library = ctypes.CDLL(getattr(_ssl, "__file__", None))

cdef NewIndex new_index = <NewIndex>address_of(_library, "CRYPTO_get_ex_new_index")
cdef Read ssl_read = <Read>address_of(_library, "SSL_read_ex")
cdef GetError get_error = <GetError>address_of(_library, "SSL_get_error")
cdef GetDescriptor get_descriptor = <GetDescriptor>address_of(_library, "SSL_get_fd")
cdef SetFlag set_read_ahead = <SetFlag>address_of(_library, "SSL_set_read_ahead")
cdef SetSize set_read_buffer = <SetSize>address_of(_library, "SSL_set_default_read_buffer_len")
cdef ClearErrors clear_errors = <ClearErrors>address_of(_library, "ERR_clear_error")
cdef bint has_all = (
    new_index and ssl_read and get_error and get_descriptor and set_read_ahead and set_read_buffer and clear_errors
)

HAS_C_FUNCTIONS = has_all and new_index(EX_INDEX_SSL, 0, NULL, <void*>note_connection, NULL, NULL) >= 0
if not HAS_C_FUNCTIONS:
    logging.getLogger("dlio").warning("This build of Python hides OpenSSL's functions, so reading over TLS is slower.")


cdef class TlsReader:
    """Reads from the `ssl.SSLSocket` that the calling thread has just made."""

    cdef object owner  # Python's object that frees the connection
    cdef void* connection
    cdef int fd

    def __init__(self, sock):
        self.owner = sock._sslobj
        self.connection = latest_connection
        self.fd = sock.fileno()
        if self.owner is None or not self.connection or get_descriptor(self.connection) != self.fd:
            raise ValueError("this is not the socket that the thread made last")
        set_read_ahead(self.connection, 1)
        set_read_buffer(self.connection, READ_AHEAD_BYTES)

    cdef int fill(self, uint8_t* out, int64_t size, int64_t* filled, int64_t stall_ns) noexcept nogil:
        # Return 0 once all has come, and otherwise OpenSSL's error.
        cdef size_t got
        cdef int error
        cdef int64_t deadline_ns = 0
        clear_errors()
        while filled[0] < size:
            if ssl_read(self.connection, out + filled[0], size - filled[0], &got):
                filled[0] += got
                deadline_ns = 0
                continue
            error = get_error(self.connection, 0)
            if error != ERROR_WANT_READ and error != ERROR_WANT_WRITE and (error != ERROR_SYSCALL or errno != EINTR):
                return error
            deadline_ns = deadline_ns or now_ns() + stall_ns
            if stall_ns and now_ns() > deadline_ns:
                return ERROR_WANT_READ
            # OpenSSL holds less than a record by now, so all but that much is still to arrive.
            sleep_until(self.fd, max(size - filled[0] - RECORD_BYTES, <int64_t>1))
        return 0

    def read_into(self, uint8_t[::1] out not None, double stall_seconds):
        """Fill `out`, and return how many bytes came before the server closed. A limit of 0 waits for ever."""
        cdef int64_t filled = 0
        cdef int error, number
        if out.shape[0] >> 31:
            raise ValueError("a piece must be under 2 GiB")
        with nogil:
            error = self.fill(&out[0], out.shape[0], &filled, <int64_t>(stall_seconds * 1e9))
            number = errno
            clear_errors()
        if error == ERROR_WANT_READ:
            raise TimeoutError
        if error == ERROR_SYSCALL and number:
            raise OSError(number, os.strerror(number))
        if error and error != ERROR_ZERO_RETURN and error != ERROR_SYSCALL:
            raise OSError(0, "TLS was cut off, or a record was damaged")
        return filled
