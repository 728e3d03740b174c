/* Copies most of a long JSON string with AVX2 or NEON, for jsontext.pyx. `plain_end` does what this leaves. */
#ifndef DLIO_LONG_TEXT_H
#define DLIO_LONG_TEXT_H

#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>

#include "cpu.h"

#define LONG_TEXT __attribute__((target("avx2")))

static int long_text_supported;

__attribute__((constructor)) static void long_text_prepare(void) { long_text_supported = cpu_detect().avx2; }

/* Return a bit for each byte that is a quote, a backslash, a control character or beyond ASCII. */
LONG_TEXT static inline uint64_t long_special_bits(__m256i bytes) {
    /* Flipping one bit puts the quote next to the control characters, and the comparison is signed. */
    __m256i low = _mm256_cmpgt_epi8(_mm256_set1_epi8(' ' + 1), _mm256_xor_si256(bytes, _mm256_set1_epi8(2)));
    return (uint32_t)_mm256_movemask_epi8(_mm256_or_si256(low, _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8('\\'))));
}

/* Copy 64 bytes, and return those bits of them. */
LONG_TEXT static inline uint64_t long_copy_64(const uint8_t *at, uint8_t *out) {
    __m256i first = _mm256_loadu_si256((const __m256i *)at);
    __m256i second = _mm256_loadu_si256((const __m256i *)(at + 32));
    _mm256_storeu_si256((__m256i *)out, first);
    _mm256_storeu_si256((__m256i *)(out + 32), second);
    return long_special_bits(first) | long_special_bits(second) << 32;
}
#elif defined(__aarch64__)
#include "plain_text.h"

#define LONG_TEXT

enum { long_text_supported = 1 };

static inline uint64_t long_copy_64(const uint8_t *at, uint8_t *out) {
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201u));
    uint8x16_t found[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) found[i] = vandq_u8(plain_special_bytes(at + 16 * i), bits);
    memcpy(out, at, 64);
    uint8x16_t sums = vpaddq_u8(vpaddq_u8(found[0], found[1]), vpaddq_u8(found[2], found[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}
#endif

#ifdef LONG_TEXT
LONG_TEXT static const uint8_t *copy_with_vectors(const uint8_t *at, const uint8_t *end, uint8_t **copy,
                                                  const uint8_t *escaped) {
    uint8_t *out = *copy;
    while (end - at > 64) {
        uint64_t special = long_copy_64(at, out);
        if (!special) {
            at += 64;
            out += 64;
            continue;
        }
        at += __builtin_ctzll(special);
        out += __builtin_ctzll(special);
        if (at[0] != '\\' || !escaped[at[1]]) break;
        *out++ = escaped[at[1]];
        at += 2;
    }
    *copy = out;
    return at;
}
#endif

/* Copy some ordinary characters and escapes of one letter to `*copy`, which is advanced, and return their end.
 * `escaped` has the character that each letter stands for, or 0. There must be room for all the bytes before `end`.
 */
static inline const uint8_t *copy_long_text(const uint8_t *at, const uint8_t *end, uint8_t **copy,
                                            const uint8_t *escaped) {
#ifdef LONG_TEXT
    if (long_text_supported) return copy_with_vectors(at, end, copy, escaped);
#endif
    return at;
}
#endif
