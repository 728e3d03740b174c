"""Generates and verifies the bytes of samples. Stored datasets depend on every constant here."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memset

from dlio._native.prng cimport fill_bytes
from dlio._native.tables cimport AT, ID, LENGTH

cdef enum:
    # A segment begins with noise, so that none repeats, and ends with the zeros that make it compress.
    SEGMENT = 512
    RUN_COST = 4  # about the bytes that deflate, zstd and LZ4 spend on such a run of zeros
    CHECKED_AT_ONCE = 16384


cdef int64_t first_difference(const uint8_t* found, const uint8_t* wanted, int64_t length) noexcept nogil:
    # Return the offset of the first byte that differs, or -1.
    cdef int64_t at = 0
    if not memcmp(found, wanted, length):
        return -1
    while found[at] == wanted[at]:
        at += 1
    return at


@cython.final
cdef class Content:
    """The bytes of a dataset, as a function of `key`, a sample's id and size, and an offset.

    Two kinds of repetition give a dedup ratio. In each `group` of samples, the later ones repeat the first `distinct`.
    Within a sample, the start recurs `repeats` times, with a period that is a multiple of `least_grain`.
    """

    def __init__(
        self, uint64_t key, double compress_ratio=1, int64_t group=1, int64_t distinct=1, double repeats=1,
        int64_t least_grain=SEGMENT,
    ):
        if not (compress_ratio >= 1 and repeats >= 1 and 1 <= distinct <= group and least_grain >= SEGMENT):
            raise ValueError("no such content")
        self.key = key
        self.noise = 1 / compress_ratio
        self.unique = 1 / repeats
        self.group = group
        self.distinct = distinct
        self.least_grain = least_grain

    cdef int64_t origin(self, int64_t sample) noexcept nogil:
        if self.group == self.distinct:
            return sample
        return sample - sample % self.group + sample % self.group % self.distinct

    cdef int64_t period(self, int64_t size) noexcept nogil:
        # Prefer a period that is a multiple of a large power of two, so that a store with large blocks finds the
        # repeats.
        cdef int64_t wanted = <int64_t>(size * self.unique)
        cdef int64_t grain = self.least_grain
        if self.unique == 1:
            return size
        while 32 * grain <= wanted:
            grain *= 2
        return min(max((wanted + grain // 2) // grain, <int64_t>1) * grain, size)

    cdef void thin(self, uint8_t* out, int64_t length, int64_t sample, int64_t offset, int64_t size) noexcept nogil:
        # Zero the end of each segment, to give the compression ratio.
        cdef int64_t room, budget, kept
        cdef int64_t start = offset - offset % SEGMENT
        cdef int64_t end = offset + length
        cdef int64_t tail = size % SEGMENT
        while start < end:
            room = min(size - start, <int64_t>SEGMENT)
            # How much of the segment stays noise, in 256ths of a byte. The fractions are dithered over the segments.
            budget = <int64_t>(256 * room * self.noise) - 256 * RUN_COST
            # The last whole segment has less noise, to make up for a short tail that cannot compress enough.
            if start + SEGMENT == size - tail:
                budget -= max(256 * min(tail, <int64_t>(8 + RUN_COST)) - <int64_t>(256 * tail * self.noise), <int64_t>0)
            kept = (max(budget, 256 * min(room, <int64_t>8)) + (start // SEGMENT + sample) * 159 % 256) >> 8
            kept = max(start + kept, offset)
            room = min(start + room, end)
            if kept < room:
                memset(out + kept - offset, 0, room - kept)
            start += SEGMENT

    cdef void put(self, uint8_t* out, int64_t length, int64_t sample, int64_t offset, int64_t size) noexcept nogil:
        # Write `length` bytes from `offset` of a sample of `size`.
        cdef int64_t take
        cdef int64_t period = self.period(size)
        sample = self.origin(sample)
        if offset >= period > 0:
            offset %= period
        while length > 0:
            take = min(length, period - offset)
            fill_bytes(out, take, self.key, sample, offset)
            if self.noise < 1:
                self.thin(out, take, sample, offset, period)
            out += take
            length -= take
            offset = 0

    def origins(self, const int64_t[:] samples):
        """Return, for each of `samples`, the first sample that has the same bytes."""
        result = np.empty(samples.shape[0], np.int64)
        cdef int64_t[::1] out = result
        cdef Py_ssize_t i
        for i in range(samples.shape[0]):
            out[i] = self.origin(samples[i])
        return result

    def period_of(self, int64_t size):
        """Return after how many bytes a sample of `size` repeats itself."""
        return self.period(size)

    def fill(self, uint8_t[::1] out, int64_t sample, int64_t offset, int64_t size):
        """Fill `out` from byte `offset` of `sample`, running on into the next samples, each of `size`."""
        cdef int64_t take
        cdef int64_t done = 0
        cdef int64_t total = out.shape[0]
        if size <= 0:
            raise ValueError("samples must not be empty")
        sample += offset // size
        offset %= size
        with nogil:
            while done < total:
                take = min(total - done, size - offset)
                self.put(&out[done], take, sample, offset, size)
                done += take
                sample += 1
                offset = 0

    def compare(self, const uint8_t[::1] data, const int64_t[:, ::1] samples):
        """Return the first wrong byte of `samples` as (row, offset in the sample, found, wanted), or None."""
        cdef uint8_t[CHECKED_AT_ONCE] wanted
        cdef const uint8_t* found = NULL
        cdef Py_ssize_t i
        cdef int64_t take
        cdef int64_t done = 0
        cdef int64_t wrong = -1
        for i in range(samples.shape[0]):
            if not 0 <= samples[i, AT] <= samples[i, AT] + samples[i, LENGTH] <= data.shape[0]:
                raise ValueError(f"sample {i} is not in the buffer")
        with nogil:
            for i in range(samples.shape[0]):
                done = 0
                while done < samples[i, LENGTH]:
                    found = &data[samples[i, AT] + done]
                    take = min(samples[i, LENGTH] - done, <int64_t>CHECKED_AT_ONCE)
                    self.put(wanted, take, samples[i, ID], done, samples[i, LENGTH])
                    wrong = first_difference(found, wanted, take)
                    if wrong >= 0:
                        break
                    done += take
                if wrong >= 0:
                    break
        return None if wrong < 0 else (i, done + wrong, found[wrong], wanted[wrong])
