/* Passes over the ordinary characters of a JSON string, for jsontext.pyx. SSE2 is part of every x86-64 CPU. */
#ifndef DLIO_PLAIN_TEXT_H
#define DLIO_PLAIN_TEXT_H

#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>

/* Return a bit for each of 16 bytes that is a quote, a backslash, a control character or beyond ASCII. */
static inline uint32_t plain_special_bits(const uint8_t *at) {
    __m128i bytes = _mm_loadu_si128((const __m128i *)at);
    __m128i marks = _mm_or_si128(_mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')), _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')));
    /* The comparison is signed, so the bytes beyond ASCII are below the space too. */
    return _mm_movemask_epi8(_mm_or_si128(marks, _mm_cmplt_epi8(bytes, _mm_set1_epi8(' '))));
}
#endif

/* Return the first quote, backslash, control character or byte beyond ASCII, or else `end`.
 * Unless `copy` is NULL, the bytes before that go there, and perhaps others before `end` too.
 */
static inline const uint8_t *plain_end(const uint8_t *at, const uint8_t *end, uint8_t *copy) {
    const uint8_t *start = at;
#ifdef __SSE2__
    for (; end - at >= 32; at += 32) {
        uint32_t special = plain_special_bits(at) | plain_special_bits(at + 16) << 16;
        if (copy) memcpy(copy + (at - start), at, 32);
        if (special) return at + __builtin_ctz(special);
    }
#endif
    for (; at < end && *at >= ' ' && *at < 128 && *at != '"' && *at != '\\'; at++)
        if (copy) copy[at - start] = *at;
    return at;
}
#endif
