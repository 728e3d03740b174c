/* Passes over the ordinary characters of a JSON string, for jsontext.pyx.
 *
 * SSE2 is part of every x86-64 CPU, and NEON of every aarch64 one.
 */
#ifndef DLIO_PLAIN_TEXT_H
#define DLIO_PLAIN_TEXT_H

#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <emmintrin.h>

#define PLAIN_BITS_PER_BYTE 1

/* Return a bit for each of 16 bytes that is a quote, a backslash, a control character or beyond ASCII. */
static inline uint32_t plain_special_bits(const uint8_t *at) {
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
    __m128i marks = _mm_or_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')), _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
    /* The comparison is signed, so the bytes beyond ASCII are below the space too. */
    return _mm_movemask_epi8(_mm_or_si128(marks, _mm_cmplt_epi8(bytes, _mm_set1_epi8(' '))));
}

static inline uint64_t plain_special_of_32(const uint8_t *at) {
    return plain_special_bits(at) | plain_special_bits(at + 16) << 16;
}
#elif defined(__aarch64__)
#include <arm_neon.h>

#define PLAIN_BITS_PER_BYTE 2

static inline uint8x16_t plain_special_bytes(const uint8_t *at) {
    uint8x16_t bytes = vld1q_u8(at);
    uint8x16_t marks = vorrq_u8(vceqq_u8(bytes, vdupq_n_u8('"')), vceqq_u8(bytes, vdupq_n_u8('\\')));
    return vorrq_u8(marks, vcltq_s8(vreinterpretq_s8_u8(bytes), vdupq_n_s8(' ')));
}

/* NEON cannot collect a bit from each byte, so each gets a place of its own and neighbours are added. */
static inline uint64_t plain_special_of_32(const uint8_t *at) {
    const uint8x16_t bits = vreinterpretq_u8_u32(vdupq_n_u32(0x40100401));
    uint8x16_t sums = vpaddq_u8(vandq_u8(plain_special_bytes(at), bits), vandq_u8(plain_special_bytes(at + 16), bits));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}
#endif

/* Return the first quote, backslash, control character or byte beyond ASCII, or else `end`.
 * Unless `copy` is NULL, the bytes before that go there, and perhaps others before `end` too.
 */
static inline const uint8_t *plain_end(const uint8_t *at, const uint8_t *end, uint8_t *copy) {
    const uint8_t *start = at;
#ifdef PLAIN_BITS_PER_BYTE
    for (; end - at >= 32; at += 32) {
        uint64_t special = plain_special_of_32(at);
        if (copy) memcpy(copy + (at - start), at, 32);
        if (special) return at + __builtin_ctzll(special) / PLAIN_BITS_PER_BYTE;
    }
#endif
    for (; at < end && *at >= ' ' && *at < 128 && *at != '"' && *at != '\\'; at++)
        if (copy) copy[at - start] = *at;
    return at;
}
#endif
