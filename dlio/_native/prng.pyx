"""Bytes and random numbers as pure functions of a key. Stored datasets depend on every constant here."""

from libc.math cimport M_PI, cos, log, sqrt
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

cdef extern from *:
    """
    static inline uint64_t folded_product(uint64_t a, uint64_t b) {
        __uint128_t product = (__uint128_t)a * b;
        return (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    """
    uint64_t folded_product(uint64_t a, uint64_t b) nogil

cdef uint64_t STEP = 0xA0761D6478BD642FULL


cdef void fill_bytes(uint8_t* out, size_t length, uint64_t key, uint64_t sample, uint64_t offset) noexcept nogil:
    # Each 64-bit word costs one multiplication. Every sample has its own start and its own mask, so two samples share
    # no run of words even where their counters overlap.
    cdef uint64_t start = draw(key, sample)
    cdef uint64_t word
    cdef uint64_t mask = mix(start)
    cdef uint64_t state = start + (offset >> 3) * STEP
    cdef uint64_t step = STEP
    cdef size_t take
    cdef size_t skip = offset & 7
    if skip:
        word = folded_product(state, state ^ mask)
        take = min(length, 8 - skip)
        memcpy(out, <uint8_t*>&word + skip, take)
        out += take
        length -= take
        state += step
    while length >= 8:
        word = folded_product(state, state ^ mask)
        memcpy(out, &word, 8)
        out += 8
        length -= 8
        state += step
    word = folded_product(state, state ^ mask)
    memcpy(out, &word, length)


def derive(seed, *labels):
    """Derive a key from a seed, for the use that `labels` name. Different labels give unrelated keys."""
    cdef uint64_t key = mix(seed & 0xFFFFFFFFFFFFFFFF)
    for label in labels:
        for number in label.encode() if isinstance(label, str) else (label,):
            key = draw(key, number)
    return key


def normals(double[::1] out, uint64_t key, const int64_t[:] counters):
    """Fill `out` with one standard normal deviate for each counter."""
    cdef Py_ssize_t i
    cdef uint64_t bits
    if out.shape[0] != counters.shape[0]:
        raise ValueError("one output for each counter")
    with nogil:
        for i in range(out.shape[0]):
            bits = draw(key, counters[i])
            out[i] = sqrt(-2 * log(((bits >> 32) + 0.5) / 4294967296.0)) * cos(
                2 * M_PI * (bits & 0xFFFFFFFFULL) / 4294967296.0
            )
