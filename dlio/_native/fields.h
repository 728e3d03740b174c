/* Parses a run of short, plain numbers between commas with AVX2, for csvtext.pyx.
 *
 * Parsed one by one, no field can begin before the last has been read to its end. Here the commas of 64 bytes are found
 * first, and four fields are converted at once. Without AVX2 no field is taken, and the caller parses each.
 */
#ifndef DLIO_FIELDS_H
#define DLIO_FIELDS_H

#include <math.h>
#include <stddef.h>

#include "numbers.h"

#ifdef __x86_64__
#include <immintrin.h>

#define FIELDS_AVX __attribute__((target("avx2,bmi,bmi2")))

enum { FIELDS_BLOCK = 64, FIELDS_LONGEST = 16, FIELDS_AT_ONCE = 128 };

typedef struct {
    _Alignas(32) int8_t shuffle[FIELDS_LONGEST]; /* packs the digits to the right */
    double divisor;
} fields_shape;

/* Indexed by a field's length, the place of its point (its length if it has none), and whether it is negative. */
static fields_shape fields_shapes[FIELDS_LONGEST + 1][2 * FIELDS_LONGEST][2];
static int fields_supported;

static void fields_shape_of(int length, int point, int negative) {
    fields_shape *shape = &fields_shapes[length][point][negative];
    int to = FIELDS_LONGEST;
    memset(shape->shuffle, -1, FIELDS_LONGEST);
    for (int from = length - 1; from >= negative; from--)
        if (from != point) shape->shuffle[--to] = from;
    if (length && to == FIELDS_LONGEST) shape->shuffle[0] = 0; /* no digits: make the digit check reject its first byte */
    shape->divisor = length ? number_tens[point < length ? length - point - 1 : 0] * (negative ? -1 : 1) : NAN;
}

static void fields_prepare(void) {
    fields_supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
    for (int length = 0; length <= FIELDS_LONGEST; length++)
        for (int point = 0; point <= length; point++)
            for (int negative = 0; negative < 2; negative++) fields_shape_of(length, point, negative);
}

FIELDS_AVX static inline uint64_t fields_commas(const uint8_t *p) {
    __m256i text = _mm256_loadu_si256((const __m256i *)p);
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(text, _mm256_set1_epi8(',')));
}

/* Take the digits and the divisor of fields, until one is not plain or there are `most`. Return their count. */
FIELDS_AVX static inline ptrdiff_t fields_gather(
    const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, ptrdiff_t most, __m128i *digits,
    double *divisors
) {
    const __m128i points = _mm_set1_epi8('.'), zeros = _mm_set1_epi8('0'), past_nine = _mm_set1_epi8(128 - 10);
    const uint8_t *at = *cursor, *block = at;
    ptrdiff_t count = 0;
    for (; block < end && readable - block >= FIELDS_BLOCK + FIELDS_LONGEST; block += FIELDS_BLOCK) {
        uint64_t commas = fields_commas(block) | fields_commas(block + FIELDS_BLOCK / 2) << FIELDS_BLOCK / 2;
        if (end - block < FIELDS_BLOCK) commas = _bzhi_u64(commas, end - block);
        for (; commas; commas &= commas - 1) {
            size_t length = block + _tzcnt_u64(commas) - at;
            if (length > FIELDS_LONGEST || count == most) goto done;
            __m128i text = _mm_loadu_si128((const __m128i *)at);
            size_t point = _tzcnt_u32(_mm_movemask_epi8(_mm_cmpeq_epi8(text, points)) | 1u << length);
            const fields_shape *shape = &fields_shapes[length][point][*at == '-'];
            __m128i packed = _mm_shuffle_epi8(_mm_sub_epi8(text, zeros), *(const __m128i *)shape->shuffle);
            if (_mm_movemask_epi8(_mm_adds_epu8(packed, past_nine))) goto done;
            digits[count] = packed, divisors[count++] = shape->divisor;
            at += length + 1;
        }
    }
done:
    *cursor = at;
    return count;
}

/* Combine the digits of two fields, four at a time, into numbers below 10,000. */
FIELDS_AVX static inline __m256i fields_quarters(const __m128i *digits) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_loadu_si256((const __m256i *)digits), _mm256_set1_epi16(10 | 1 << 8));
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(100 | 1 << 16));
}

/* A field with a point has at most 15 digits, which are an exact double. One without is divided by 1. So each is
 * rounded once. */
FIELDS_AVX static inline __m256d fields_convert(const __m128i *digits, const double *divisors) {
    __m256i quarters = _mm256_packus_epi32(fields_quarters(digits), fields_quarters(digits + 2));
    __m256i halves = _mm256_madd_epi16(quarters, _mm256_set1_epi32(10000 | 1 << 16)); /* of fields 0, 2, 1 and 3 */
    halves = _mm256_permutevar8x32_epi32(halves, _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));
    __m256d high = _mm256_cvtepi32_pd(_mm256_castsi256_si128(halves));
    __m256d low = _mm256_cvtepi32_pd(_mm256_extracti128_si256(halves, 1));
    return (high * 1e8 + low) / _mm256_loadu_pd(divisors);
}

FIELDS_AVX static ptrdiff_t fields_with_avx(
    const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, double *out, ptrdiff_t most
) {
    __m128i digits[FIELDS_AT_ONCE + 4];
    double divisors[FIELDS_AT_ONCE + 4];
    ptrdiff_t total = 0, count, i;
    do {
        count = most - total < FIELDS_AT_ONCE ? most - total : FIELDS_AT_ONCE;
        count = fields_gather(cursor, end, readable, count, digits, divisors);
        for (i = 0; i + 4 <= count; i += 4) _mm256_storeu_pd(out + total + i, fields_convert(digits + i, divisors + i));
        if (i < count) {
            for (ptrdiff_t spare = count; spare < i + 4; spare++) digits[spare] = digits[i], divisors[spare] = 1;
            for (__m256d last = fields_convert(digits + i, divisors + i); i < count; i++) out[total + i] = last[i % 4];
        }
        total += count;
    } while (count == FIELDS_AT_ONCE);
    return total;
}
#else
static void fields_prepare(void) {}
#endif

/* Parse up to `most` fields that each end in a comma before `end`, an empty one as NaN. Move the cursor past them, and
 * return their count. Bytes up to `readable` may be looked at. */
static inline ptrdiff_t fields_parse(
    const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, double *out, ptrdiff_t most
) {
#ifdef __x86_64__
    if (fields_supported) return fields_with_avx(cursor, end, readable, out, most);
#endif
    return 0;
}
#endif
