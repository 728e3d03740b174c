/* Copies most of a long JSON string with AVX2, for jsontext.pyx. `plain_end` does what this leaves, on any CPU. */
#ifndef DLIO_LONG_TEXT_H
#define DLIO_LONG_TEXT_H

#include <stdint.h>

#ifdef __x86_64__
#include <immintrin.h>

/* Return a bit for each byte that is a quote, a backslash, a control character or beyond ASCII. */
__attribute__((target("avx2"))) static inline uint64_t long_special_bits(__m256i bytes) {
    /* Flipping one bit puts the quote next to the control characters, and the comparison is signed. */
    __m256i low = _mm256_cmpgt_epi8(_mm256_set1_epi8(' ' + 1), _mm256_xor_si256(bytes, _mm256_set1_epi8(2)));
    return (uint32_t)_mm256_movemask_epi8(_mm256_or_si256(low, _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8('\\'))));
}

__attribute__((target("avx2"))) static const uint8_t *copy_with_avx2(const uint8_t *at, const uint8_t *end,
                                                                     uint8_t **copy, const uint8_t *escaped) {
    uint8_t *out = *copy;
    while (end - at > 64) {
        __m256i first = _mm256_loadu_si256((const __m256i *)at);
        __m256i second = _mm256_loadu_si256((const __m256i *)(at + 32));
        _mm256_storeu_si256((__m256i *)out, first);
        _mm256_storeu_si256((__m256i *)(out + 32), second);
        uint64_t special = long_special_bits(first) | long_special_bits(second) << 32;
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
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return copy_with_avx2(at, end, copy, escaped);
#endif
    return at;
}
#endif
