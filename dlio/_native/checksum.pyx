"""CRC-32C and CRC-32, and the arithmetic that checks a zip member whose parts arrive in any order."""

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from dlio._native.tables cimport AT, FILE, LEAD, LENGTH, ROW

cdef extern from "crc.h" nogil:
    ctypedef struct crc_kind:
        pass
    int crc_best_level()
    void crc_prepare(crc_kind* kind, int castagnoli)
    uint32_t crc_advance(const crc_kind* kind, int level, uint32_t state, const uint8_t* data, size_t length)
    uint32_t crc_shift(const crc_kind* kind, uint32_t state, uint64_t count)

cdef crc_kind castagnoli, ieee
crc_prepare(&castagnoli, 1)
crc_prepare(&ieee, 0)
cdef int best = crc_best_level()

# The instruction sets: 0 is portable code. On x86-64, 1 uses the CPU's CRC and carry-less multiplication instructions,
# 2 and 3 multiply 256 and 512 bits at once, and 4 runs the CRC instruction beside that. On aarch64, 1 is the CRC
# instructions and 2 adds carry-less multiplication.
BEST_LEVEL = best


cdef uint32_t extend_crc32c(uint32_t value, const uint8_t* data, size_t length) noexcept nogil:
    return ~crc_advance(&castagnoli, best, ~value, data, length)


cdef uint32_t extend_crc32(uint32_t value, const uint8_t* data, size_t length) noexcept nogil:
    return ~crc_advance(&ieee, best, ~value, data, length)


cdef uint32_t extend(const crc_kind* kind, const uint8_t[::1] data, uint32_t value, int level) except? 0:
    if not 0 <= level <= best:
        raise ValueError(f"this CPU has checksum levels 0 to {best}, not {level}")
    with nogil:
        value = ~crc_advance(kind, level, ~value, &data[0], data.shape[0])
    return value


def crc32c(data, uint32_t value=0, int level=best):
    """Extend the CRC-32C `value` over `data`."""
    return extend(&castagnoli, data, value, level)


def crc32(data, uint32_t value=0, int level=best):
    """Extend the CRC-32 `value` over `data`."""
    return extend(&ieee, data, value, level)


def crc32_term(uint32_t value, uint64_t bytes_after):
    """Return the term of a part that has the CRC-32 `value`. The CRC-32 of the whole is the XOR of all terms."""
    return crc_shift(&ieee, value, bytes_after)


def crc32_of_zeros(uint32_t value, uint64_t count):
    """Extend the CRC-32 `value` over `count` zero bytes."""
    return <uint32_t>~crc_shift(&ieee, ~value, count)


cdef uint32_t stated_crc(const uint8_t* zip_header, int64_t stated) noexcept nogil:
    # Return the CRC-32 that a zip member must have: `stated` or, if that is negative, the one in its header.
    cdef uint32_t expected = <uint32_t>stated
    if stated < 0:
        memcpy(&expected, zip_header + ZIP_CRC_AT, 4)
    return expected


def member_terms(
    const uint8_t[::1] raw, const int64_t[:, ::1] samples, const int64_t[:, ::1] pieces, const int64_t[:] counts,
    const int64_t[:] zip_header_bytes, const int64_t[:] stated, uint32_t[::1] terms,
):
    """Compute each sample's term of the CRC-32 of its stored zip member.

    A file's first piece begins at the member's zip header. Its term includes the expected CRC, which is `stated` or, if
    that is negative, the one in the header. The terms of a whole, undamaged member therefore XOR to zero.
    """
    cdef Py_ssize_t i
    cdef int64_t file, skip, after
    cdef uint32_t expected
    cdef const uint8_t* data
    if not samples.shape[0] == pieces.shape[0] == terms.shape[0]:
        raise ValueError("one piece and one term for each sample")
    with nogil:
        for i in range(samples.shape[0]):
            file = samples[i, FILE]
            data = &raw[pieces[i, AT]]
            skip = 0
            expected = 0
            if samples[i, ROW] == 0:
                skip = zip_header_bytes[file]
                expected = stated_crc(data, stated[file])
            after = (counts[file] - 1 - samples[i, ROW]) * (pieces[i, LENGTH] - pieces[i, LEAD])
            terms[i] = expected ^ crc_shift(
                &ieee, ~crc_advance(&ieee, best, 0xFFFFFFFFU, data + skip, pieces[i, LENGTH] - skip), after
            )
