"""The spans of a trace. Any thread adds them to a ring, and one thread writes them as events in Chrome's format."""

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, strlen, strrchr

from dlio._native.clock cimport nap_until, now_ns
from dlio._native.locks cimport pthread_mutex_init, pthread_mutex_lock, pthread_mutex_unlock
from dlio._native.paths cimport PATH_BYTES, Paths

cdef enum:
    RING_SPANS = 65536
    LONGEST_EVENT = 6 * PATH_BYTES + 512  # each byte of a path may need an escape of six

cdef bytes all_triples = b"".join([b"%03d" % number for number in range(1000)])
cdef const char* triples = all_triples


cdef void nap() noexcept with gil:
    # Take the GIL and release it, so that it is free whether or not the caller held it: the thread that drains the ring
    # needs it.
    with nogil:
        nap_until(now_ns() + 1000000)


# Events are formatted by hand, because with snprintf one would take longer than reading 4 KiB does.
cdef inline char* put(char* at, const char* text) noexcept nogil:
    cdef size_t length = strlen(text)
    memcpy(at, text, length)
    return at + length


cdef inline char* put_number(char* at, unsigned long long number) noexcept nogil:
    # Write a number in groups of three digits, without leading zeros. It may write three bytes beyond the end.
    cdef int zeros
    if number >= 1000:
        return put_triple(put_number(at, number // 1000), number % 1000)
    zeros = (number < 100) + (number < 10)
    memcpy(at, triples + 3 * number + zeros, 4)
    return at + 3 - zeros


cdef inline char* put_triple(char* at, unsigned long long number) noexcept nogil:
    memcpy(at, triples + 3 * number, 4)
    return at + 3


cdef inline char* put_microseconds(char* at, int64_t ns) noexcept nogil:
    ns = max(ns, <int64_t>0)
    return put_triple(put(put_number(at, ns // 1000), "."), ns % 1000)


cdef inline char* put_escaped(char* at, const char* text) noexcept nogil:
    cdef const char* hexadecimal = "0123456789abcdef"
    while text[0]:
        if <uint8_t>text[0] < 32 or text[0] == b'"' or text[0] == b"\\":
            at = put(at, "\\u00")
            at[0] = hexadecimal[text[0] >> 4]
            at[1] = hexadecimal[text[0] & 15]
            at += 2
        else:
            at[0] = text[0]
            at += 1
        text += 1
    return at


@cython.final
cdef class Spans:
    """The ring of one rank's spans. A thread that finds it full waits, so no span is lost before it is `closed`.

    `shift_ns` is added to this host's monotonic clock to give the trace's.
    """

    def __cinit__(self, int64_t rank, int64_t ranks):
        self.rank = rank
        self.ranks = ranks
        self.held = {}
        pthread_mutex_init(&self.mutex, NULL)
        self.ring = <Span*>malloc(RING_SPANS * sizeof(Span))
        if not self.ring:
            raise MemoryError

    def __dealloc__(self):
        free(self.ring)

    def thread_id(self, int64_t track):
        """Return a track's thread id in the trace. Perfetto needs ids that differ across ranks, and reserves 0."""
        return (track + 1) * self.ranks + self.rank

    cdef void add(self, Span* spans, int count) noexcept nogil:
        cdef int i
        pthread_mutex_lock(&self.mutex)
        while self.added + count - self.taken > RING_SPANS:
            pthread_mutex_unlock(&self.mutex)
            if self.closed:
                return
            nap()
            pthread_mutex_lock(&self.mutex)
        for i in range(count):
            spans[i].began += self.shift_ns
            spans[i].ended += self.shift_ns
            self.ring[(self.added + i) % RING_SPANS] = spans[i]
        self.added += count
        pthread_mutex_unlock(&self.mutex)

    cdef char* spell(self, char* at, const Span* span) noexcept nogil:
        cdef char[PATH_BYTES] path
        cdef const char* last
        at = put(put(put(at, ',\n{"name":"'), span.name), '","ph":"X","pid":')
        at = put_number(put(put_number(at, self.rank), ',"tid":'), (span.track + 1) * self.ranks + self.rank)
        at = put_microseconds(put(at, ',"ts":'), span.began)
        at = put_microseconds(put(at, ',"dur":'), span.ended - span.began)
        if not span.paths:
            return put(at, "}")
        if not (<Paths>span.paths).spell(span.file, path):
            path[0] = 0
        if span.size < 0:
            return put(put_escaped(put(at, ',"args":{"path":"'), path), '"}}')
        last = strrchr(path, b"/")
        at = put_escaped(put(at, ',"args":{"file":"'), last + 1 if last else path)
        at = put_number(put(put_number(put(at, '","offset":'), span.offset), ',"bytes":'), span.size)
        return put(at, "}}")

    def take(self, uint8_t[::1] out):
        """Fill `out` with events, each preceded by a comma.

        Return the bytes written, which are 0 if the ring is empty.
        """
        cdef char* start = <char*>&out[0]
        cdef char* at = start
        cdef int64_t added
        cdef int64_t taken = self.taken
        if out.shape[0] < LONGEST_EVENT:
            raise ValueError("the buffer may not hold an event")
        with nogil:
            pthread_mutex_lock(&self.mutex)
            added = self.added
            pthread_mutex_unlock(&self.mutex)
            while taken < added and at - start <= out.shape[0] - LONGEST_EVENT:
                at = self.spell(at, &self.ring[taken % RING_SPANS])
                taken += 1
            pthread_mutex_lock(&self.mutex)
            self.taken = taken
            pthread_mutex_unlock(&self.mutex)
        return at - start


@cython.final
cdef class Track:
    """One row of the trace. Times in seconds are by `time.perf_counter`. A meter's track needs the `paths` it reads."""

    def __init__(self, Spans spans not None, int64_t number, Paths paths=None):
        self.spans = spans
        self.number = number
        self.paths = paths
        spans.held[paths] = paths  # keep them alive while the ring may point to them

    cdef void call(
        self, const char* name, int64_t slot, int64_t began, int64_t ended, int64_t file, int64_t offset, int64_t size
    ) noexcept nogil:
        # A meter may have several calls in flight. Each has a `slot`, and goes on the track that many after this one.
        cdef Span span = Span(name, <void*>self.paths, self.number + slot, began, ended, file, offset, size)
        self.spans.add(&span, 1)

    cdef void work(self, const char* name, int64_t began, int64_t ended) noexcept nogil:
        cdef Span span = Span(name, NULL, self.number, began, ended, 0, 0, -1)
        self.spans.add(&span, 1)

    cdef Span plain(self, const char* name, double began, double ended) noexcept:
        return Span(name, NULL, self.number, <int64_t>(began * 1e9), <int64_t>(ended * 1e9), 0, 0, -1)

    def span(
        self, str name not None, double began, double ended, Paths paths=None, int64_t file=0, int64_t offset=0,
        int64_t size=-1,
    ):
        """Add a span. `name` must come from a small set and need no escaping. For I/O, give `paths` and `file`."""
        cdef bytes word = self.spans.held.get(name) or self.spans.held.setdefault(name, name.encode()[:64])
        cdef Span span = self.plain(word, began, ended)
        if paths is not None:
            if not 0 <= file < paths.count:
                raise IndexError(file)
            self.spans.held[paths] = paths
            span.paths = <void*>paths
            span.file = file
            span.offset = offset
            span.size = size
        self.spans.add(&span, 1)

    cdef void step(self, double began, double arrived, double met, double stepped, double ended) noexcept:
        # Add the spans of one step. Ranks synchronise either before it, until `met`, or after it. A single rank does
        # neither, and gets no "sync" span.
        cdef Span[3] spans
        spans[0] = self.plain("wait", began, arrived)
        spans[1] = self.plain("step", met, stepped)
        spans[2] = self.plain("sync", arrived, met) if met > arrived else self.plain("sync", stepped, ended)
        self.spans.add(spans, 2 + (spans[2].ended > spans[2].began))
