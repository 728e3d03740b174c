"""The steps of a ranged GET that cost most in Python: waiting for the answer, and checking its head."""

import os

from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr

cdef extern from "<poll.h>" nogil:
    struct pollfd:
        int fd
        short events

    enum:
        POLLIN

    int poll(pollfd* descriptors, unsigned long count, int milliseconds)

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_DONTWAIT
        MSG_NOSIGNAL
        MSG_PEEK
        SOL_SOCKET
        SO_RCVLOWAT

    int setsockopt(int fd, int level, int name, const void* value, unsigned length)
    ssize_t send(int fd, const void* data, size_t length, int flags)
    ssize_t recv(int fd, void* out, size_t length, int flags)

cdef enum:
    LONGEST_HEAD = 4096
    PATIENCE_MILLISECONDS = 100
    MOST_DIGITS = 18

HEAD_BYTES = LONGEST_HEAD


cdef bint is_readable(int fd, int milliseconds) noexcept nogil:
    cdef pollfd wanted
    wanted.fd = fd
    wanted.events = POLLIN
    return poll(&wanted, 1, milliseconds) != 0


cdef void sleep_until(int fd, int count) noexcept nogil:
    cdef int one = 1
    if count >= LONGEST_HEAD:
        setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &count, sizeof(count))
    is_readable(fd, PATIENCE_MILLISECONDS)
    if count >= LONGEST_HEAD:
        setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &one, sizeof(one))


def is_quiet(int fd):
    """Return whether the other end of an idle socket has neither sent anything nor closed it."""
    return not is_readable(fd, 0)


def await_bytes(int fd, int count):
    """Sleep until so many bytes have arrived, but not for long. An error's answer is short, and a link may be slow."""
    if count > 0:
        with nogil:
            sleep_until(fd, count)


def send_and_peek(int fd, bytes request not None, int count):
    """Send on a blocking socket, and do as `await_bytes`. Return what has come of the head, and leave it there."""
    cdef const char* unsent = request
    cdef ssize_t left = len(request)
    cdef ssize_t moved = 0
    cdef char[LONGEST_HEAD] head
    cdef int failure = 0
    with nogil:
        while left and not failure:
            moved = send(fd, unsent, left, MSG_NOSIGNAL)
            if moved >= 0:
                unsent += moved
                left -= moved
            elif errno != EINTR:
                failure = errno
        if not failure:
            sleep_until(fd, count)
            moved = recv(fd, head, LONGEST_HEAD, MSG_PEEK | MSG_DONTWAIT)
    if failure:
        raise OSError(failure, os.strerror(failure))
    return head[:max(moved, 0)]


cdef struct Text:
    const uint8_t* at
    const uint8_t* end


cdef bint take_word(Text* text, const char* word) noexcept:
    # Move past `word` and the blanks after it, if the text begins with it in either case.
    cdef const uint8_t* at = text.at
    while word[0]:
        if at == text.end or (at[0] | 32 if 65 <= at[0] <= 90 else at[0]) != word[0]:
            return False
        at += 1
        word += 1
    while at < text.end and at[0] == b" ":
        at += 1
    text.at = at
    return True


cdef int64_t take_number(Text* text) noexcept:
    # Return -1 if there is none.
    cdef const uint8_t* first = text.at
    cdef int64_t number = 0
    while text.at < text.end and 48 <= text.at[0] <= 57:
        if text.at - first == MOST_DIGITS:
            return -1
        number = 10 * number + text.at[0] - 48
        text.at += 1
    return number if text.at > first else -1


cdef str rest_of(const Text* text):
    return text.at[:text.end - text.at].decode("latin-1").strip()


def parse_head(const uint8_t[::1] data not None, int64_t offset, int64_t length):
    """Check that `data` begins with the whole head of a plain answer that has just the range asked for.

    Return its length, the object's size if it is given, and the ETag and the date of modification, which may be empty.
    Return None for any other answer.
    """
    if not data.shape[0] or offset < 0 or length < 1:
        return None
    cdef const uint8_t* start = &data[0]
    cdef const uint8_t* end = start + data.shape[0]
    cdef Text line = Text(start, end)
    cdef int64_t size = -1
    cdef bint has_length = False
    cdef bint has_range = False
    etag = ""
    modified = ""
    if not take_word(&line, "http/1.1 206"):
        return None
    cdef const uint8_t* newline = <const uint8_t*>memchr(start, 10, end - start)
    while newline:
        line.at = newline + 1
        newline = <const uint8_t*>memchr(line.at, 10, end - line.at)
        if not newline or newline == line.at:
            return None
        line.end = newline - 1
        if line.end[0] != 13:
            return None
        if line.at == line.end:
            break
        if take_word(&line, "content-length:"):
            has_length = take_number(&line) == length and line.at == line.end
            if not has_length:
                return None
        elif take_word(&line, "content-range:"):
            has_range = take_word(&line, "bytes ") and take_number(&line) == offset and take_word(&line, "-")
            if not has_range or take_number(&line) - offset != length - 1 or not take_word(&line, "/"):
                return None
            size = take_number(&line)
            if line.at != line.end:
                size = -1
        elif take_word(&line, "etag:"):
            etag = rest_of(&line)
        elif take_word(&line, "last-modified:"):
            modified = rest_of(&line)
        elif take_word(&line, "transfer-encoding:") or (take_word(&line, "connection:") and take_word(&line, "close")):
            return None
    if not has_length or not has_range:
        return None
    return newline + 1 - start, None if size < 0 else size, etag, modified
