"""Copies samples from buffer to buffer: together, or to another size."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from dlio._native.tables cimport AT, BUFFER, LENGTH

cdef extern from "past_cache.h":
    void copy_past_cache(uint8_t* target, const uint8_t* source, size_t length) nogil
    void finish_copies() nogil

cdef enum:
    LONG_SAMPLE = 4096  # from this length on, `resize` copies past the cache
    MOST_SEEN = 256


cdef struct Seen:
    int64_t serial
    const uint8_t* start
    int64_t size


def gather(dict buffers, int64_t[:, ::1] samples, uint8_t[::1] out, int64_t alignment):
    """Copy `samples` from their `buffers` into `out`, each at the next multiple of `alignment`, and update AT."""
    cdef const uint8_t[::1] source = None
    cdef size_t[::1] sources = np.empty(samples.shape[0], np.uintp)
    cdef Py_ssize_t i
    cdef int64_t used = 0
    cdef Seen[MOST_SEEN] seen  # Samples of a few buffers may take turns, and getting at a buffer is slow.
    cdef Seen* entry
    memset(seen, 0, sizeof(seen))
    for i in range(samples.shape[0]):
        entry = &seen[samples[i, BUFFER] & (MOST_SEEN - 1)]
        if not entry.start or entry.serial != samples[i, BUFFER]:
            source = buffers[samples[i, BUFFER]]
            entry[0] = Seen(samples[i, BUFFER], &source[0], source.shape[0])
        used += -used & (alignment - 1)
        if samples[i, AT] + samples[i, LENGTH] > entry.size or used + samples[i, LENGTH] > out.shape[0]:
            raise ValueError(f"sample {i} does not fit")
        sources[i] = <size_t>(entry.start + samples[i, AT])
        samples[i, AT] = used
        used += samples[i, LENGTH]
    with nogil:
        for i in range(samples.shape[0]):
            memcpy(&out[samples[i, AT]], <const void*>sources[i], samples[i, LENGTH])


def resize(const uint8_t[::1] source, int64_t[:, ::1] samples, const int64_t[:] places, uint8_t[::1] out, int64_t size):
    """Cut or repeat each sample to `size` bytes, as numpy.resize does, at its place in `out`. Update AT and LENGTH."""
    cdef Py_ssize_t i
    cdef int64_t length, done
    cdef uint8_t* target
    for i in range(samples.shape[0]):
        if samples[i, AT] + samples[i, LENGTH] > source.shape[0] or (places[i] + 1) * size > out.shape[0]:
            raise ValueError(f"sample {i} does not fit")
    with nogil:
        for i in range(samples.shape[0]):
            target = &out[places[i] * size]
            length = min(samples[i, LENGTH], size)
            if not length:
                memset(target, 0, size)
            elif length >= LONG_SAMPLE:
                done = 0
                while done < size:
                    copy_past_cache(target + done, &source[samples[i, AT]], min(length, size - done))
                    done += length
            else:
                memcpy(target, &source[samples[i, AT]], length)
                while length < size:
                    memcpy(target + length, target, min(length, size - length))
                    length *= 2
            samples[i, AT] = places[i] * size
            samples[i, LENGTH] = size
        finish_copies()
