/* The part of fields.h for AVX2 and NEON. It takes plain numbers of up to 16 characters, and converts four at once.
 *
 * A field with a point has at most 15 digits, which are an exact double. One without is divided by 1. So each is
 * rounded once.
 */
enum { FIELDS_BLOCK = 64, FIELDS_LONGEST = 16, FIELDS_AT_ONCE = 128 };

typedef struct {
    _Alignas(32) int8_t shuffle[FIELDS_LONGEST]; /* packs the digits to the right */
    double divisor;
} fields_shape;

/* Indexed by a field's length, the place of its point (its length if it has none), and whether it is negative. */
static fields_shape fields_shapes[FIELDS_LONGEST + 1][2 * FIELDS_LONGEST][2];

static void fields_shape_of(int length, int point, int negative) {
    fields_shape *shape = &fields_shapes[length][point][negative];
    int to = FIELDS_LONGEST;
    memset(shape->shuffle, -1, FIELDS_LONGEST);
    for (int from = length - 1; from >= negative; from--)
        if (from != point) shape->shuffle[--to] = from;
    if (length && to == FIELDS_LONGEST) shape->shuffle[0] = 0; /* no digits, so let the check reject its first byte */
    shape->divisor = length ? number_tens[point < length ? length - point - 1 : 0] * (negative ? -1 : 1) : NAN;
}

static void fields_prepare_shapes(void) {
    for (int length = 0; length <= FIELDS_LONGEST; length++)
        for (int point = 0; point <= length; point++)
            for (int negative = 0; negative < 2; negative++) fields_shape_of(length, point, negative);
}

#ifdef __x86_64__
#include <immintrin.h>

#define FIELDS_SHORT __attribute__((target("avx2,bmi,bmi2")))
typedef __m128i fields_text;

/* Return a bit for each comma among 64 bytes. */
FIELDS_SHORT static inline uint64_t fields_commas(const uint8_t *p) {
    const __m256i *text = (const __m256i *)p, commas = _mm256_set1_epi8(',');
    uint64_t low = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(text), commas));
    uint64_t high = (uint32_t)_mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256(text + 1), commas));
    return low | high << 32;
}

/* Return the place of a field's first point, or else its length. */
FIELDS_SHORT static inline size_t fields_point(fields_text text, size_t length) {
    return _tzcnt_u32(_mm_movemask_epi8(_mm_cmpeq_epi8(text, _mm_set1_epi8('.'))) | 1u << length);
}

/* Pack a field's digits to the right, and return whether they all are digits. */
FIELDS_SHORT static inline int fields_pack(fields_text text, const fields_shape *shape, fields_text *digits) {
    *digits = _mm_shuffle_epi8(_mm_sub_epi8(text, _mm_set1_epi8('0')), *(const __m128i *)shape->shuffle);
    return !_mm_movemask_epi8(_mm_adds_epu8(*digits, _mm_set1_epi8(128 - 10)));
}

/* Combine the digits of two fields, four at a time, into numbers below 10,000. */
FIELDS_SHORT static inline __m256i fields_quarters(const fields_text *digits) {
    __m256i pairs = _mm256_maddubs_epi16(_mm256_loadu_si256((const __m256i *)digits), _mm256_set1_epi16(10 | 1 << 8));
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(100 | 1 << 16));
}

FIELDS_SHORT static inline void fields_convert(const fields_text *digits, const double *divisors, double *out) {
    __m256i quarters = _mm256_packus_epi32(fields_quarters(digits), fields_quarters(digits + 2));
    __m256i halves = _mm256_madd_epi16(quarters, _mm256_set1_epi32(10000 | 1 << 16)); /* of fields 0, 2, 1 and 3 */
    halves = _mm256_permutevar8x32_epi32(halves, _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));
    __m256d high = _mm256_cvtepi32_pd(_mm256_castsi256_si128(halves));
    __m256d low = _mm256_cvtepi32_pd(_mm256_extracti128_si256(halves, 1));
    _mm256_storeu_pd(out, (high * 1e8 + low) / _mm256_loadu_pd(divisors));
}

#else
#include <arm_neon.h>

#define FIELDS_SHORT
typedef uint8x16_t fields_text;

static inline uint64_t fields_commas(const uint8_t *p) {
    const uint8x16_t bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201u));
    uint8x16_t found[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) found[i] = vandq_u8(vceqq_u8(vld1q_u8(p + 16 * i), vdupq_n_u8(',')), bits);
    uint8x16_t sums = vpaddq_u8(vpaddq_u8(found[0], found[1]), vpaddq_u8(found[2], found[3]));
    return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(sums, sums)), 0);
}

static inline size_t fields_point(fields_text text, size_t length) {
    uint8x8_t nibbles = vshrn_n_u16(vreinterpretq_u16_u8(vceqq_u8(text, vdupq_n_u8('.'))), 4);
    uint64_t points = vget_lane_u64(vreinterpret_u64_u8(nibbles), 0);
    size_t point = points ? __builtin_ctzll(points) / 4 : FIELDS_LONGEST;
    return point < length ? point : length;
}

static inline int fields_pack(fields_text text, const fields_shape *shape, fields_text *digits) {
    *digits = vqtbl1q_u8(vsubq_u8(text, vdupq_n_u8('0')), vreinterpretq_u8_s8(vld1q_s8(shape->shuffle)));
    return vmaxvq_u8(*digits) < 10;
}

/* Neighbouring lanes are joined four times, until each field's 16 digits are one number. */
static inline void fields_convert(const fields_text *digits, const double *divisors, double *out) {
#pragma GCC unroll 2
    for (int i = 0; i < 4; i += 2) {
        uint8x16_t tens = vuzp1q_u8(digits[i], digits[i + 1]);
        uint16x8_t twos = vreinterpretq_u16_u8(vmlaq_u8(vuzp2q_u8(digits[i], digits[i + 1]), tens, vdupq_n_u8(10)));
        uint32x4_t fours = vreinterpretq_u32_u16(vmlal_u8(vshrq_n_u16(twos, 8), vmovn_u16(twos), vdup_n_u8(100)));
        uint64x2_t eights = vreinterpretq_u64_u32(vmlal_n_u16(vshrq_n_u32(fours, 16), vmovn_u32(fours), 10000));
        uint64x2_t whole = vmlal_n_u32(vshrq_n_u64(eights, 32), vmovn_u64(eights), 100000000);
        vst1q_f64(out + i, vdivq_f64(vcvtq_f64_u64(whole), vld1q_f64(divisors + i)));
    }
}
#endif

/* Take the digits and the divisor of fields, until one is not plain or there are `most`. Return their count. */
FIELDS_SHORT static inline ptrdiff_t fields_gather(
    const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, ptrdiff_t most, fields_text *digits,
    double *divisors
) {
    const uint8_t *at = *cursor, *block = at;
    ptrdiff_t count = 0;
    for (; block < end && readable - block >= FIELDS_BLOCK + FIELDS_LONGEST; block += FIELDS_BLOCK) {
        uint64_t commas = fields_commas(block);
        if (end - block < FIELDS_BLOCK) commas &= ((uint64_t)1 << (end - block)) - 1;
        for (; commas; commas &= commas - 1) {
            size_t length = block + __builtin_ctzll(commas) - at;
            if (length > FIELDS_LONGEST || count == most) goto done;
            fields_text text;
            memcpy(&text, at, sizeof text);
            /* For a comparison, gcc writes part of a register that the field before has used, and so waits for it. */
            unsigned negative = (unsigned)((*at ^ '-') - 1) >> 31;
            const fields_shape *shape = &fields_shapes[length][fields_point(text, length)][negative];
            if (!fields_pack(text, shape, digits + count)) goto done;
            divisors[count++] = shape->divisor;
            at += length + 1;
        }
    }
done:
    *cursor = at;
    return count;
}

FIELDS_SHORT static ptrdiff_t fields_parse_short(
    const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, double *out, ptrdiff_t most
) {
    fields_text digits[FIELDS_AT_ONCE + 4];
    double divisors[FIELDS_AT_ONCE + 4], last[4];
    ptrdiff_t total = 0, count, i;
    do {
        count = most - total < FIELDS_AT_ONCE ? most - total : FIELDS_AT_ONCE;
        count = fields_gather(cursor, end, readable, count, digits, divisors);
        for (i = 0; i + 4 <= count; i += 4) fields_convert(digits + i, divisors + i, out + total + i);
        if (i < count) {
            for (ptrdiff_t spare = count; spare < i + 4; spare++) digits[spare] = digits[i], divisors[spare] = 1;
            for (fields_convert(digits + i, divisors + i, last); i < count; i++) out[total + i] = last[i % 4];
        }
        total += count;
    } while (count == FIELDS_AT_ONCE);
    return total;
}
