/* The part of fields.h for AVX-512. It converts eight fields at once, each in a lane of 64 bits.
 *
 * The text of the eight lies in registers, and a byte permutation brings each field's characters to its lane, in words
 * of eight that are counted from the field's end. A place in the text is held in every byte of a lane. The *narrow*
 * form takes plain numbers of up to 15 characters. The *wide* form takes up to 31, with an exponent, up to 19 digits
 * and the space that some put after a comma.
 */
#include <immintrin.h>

#define FIELDS_512 __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi,bmi2,popcnt")))
#define FIELDS_INLINE FIELDS_512 __attribute__((always_inline)) static inline
#define FIELDS_BYTES(value) _mm512_set1_epi8((char)(value))
#define FIELDS_CHARACTER(c) FIELDS_BYTES((c) ^ '0') /* the text is held so that each digit is its value */
#define FIELDS_DISTANCES(word) _mm512_set1_epi64(0x0102030405060708 + (word) * 0x0808080808080808) /* from the end */
#define FIELDS_RANKS(word) (FIELDS_BYTES(33) - FIELDS_DISTANCES(word)) /* 32 for the last character, and down from it */

enum { FIELDS_NARROW = 15, FIELDS_WIDE = 31, FIELDS_FOUND_AT_ONCE = 512 };

/* The powers of number_powers, each as the sum of two doubles. */
static double fields_power_high[2 * NUMBER_RANGE + 1], fields_power_low[2 * NUMBER_RANGE + 1];

static void fields_prepare_powers(void) {
    for (int i = 0; i <= 2 * NUMBER_RANGE; i++) {
        const number_power *power = &number_powers[i];
        fields_power_high[i] = ldexp((double)(uint64_t)(power->mantissa >> 75), power->exponent - 52);
        fields_power_low[i] = ldexp((double)(uint64_t)(power->mantissa >> 11), power->exponent - 116);
    }
}

FIELDS_INLINE __m512i fields_load(const uint8_t *p, const uint8_t *readable) {
    if (__builtin_expect(readable - p >= 64, 1)) return _mm512_loadu_si512(p);
    return _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, readable > p ? readable - p : 0), p);
}

/* Return the eight bytes at p, each in every byte of a lane. */
FIELDS_INLINE __m512i fields_spread(const uint8_t *p) {
    const int64_t each = 0x0101010101010101;
    int64_t bytes;
    memcpy(&bytes, p, 8);
    __m512i lanes = _mm512_setr_epi64(0, each, 2 * each, 3 * each, 4 * each, 5 * each, 6 * each, 7 * each);
    return _mm512_shuffle_epi8(_mm512_set1_epi64(bytes), lanes);
}

/* Return the sum of each lane's bytes, in every byte of the lane. */
FIELDS_INLINE __m512i fields_sum(__m512i bytes) {
    const __m512i firsts = _mm512_set4_epi64(0x0808080808080808, 0, 0x0808080808080808, 0);
    return _mm512_shuffle_epi8(_mm512_sad_epu8(bytes, _mm512_setzero_si512()), firsts);
}

/* Return the characters at `places`. In the wide form, the last four lanes have 128 bytes of text of their own. */
FIELDS_INLINE __m512i fields_pick(const __m512i *text, __m512i places, const int wide) {
    if (!wide) return _mm512_permutex2var_epi8(text[0], places, text[1]);
    __m512i first_four = _mm512_mask2_permutex2var_epi8(text[0], places, 0xFFFFFFFFull, text[1]);
    return _mm512_mask2_permutex2var_epi8(text[2], first_four, ~0xFFFFFFFFull, text[3]);
}

/* The same, with the digit 0 for the places up to `before`. */
FIELDS_INLINE __m512i fields_pick_after(const __m512i *text, __m512i places, __m512i before, const int wide) {
    return _mm512_maskz_mov_epi8(_mm512_cmpgt_epi8_mask(places, before), fields_pick(text, places, wide));
}

FIELDS_INLINE __m512i fields_value_of_word(__m512i digits) {
    __m512i pairs = _mm512_maddubs_epi16(digits, _mm512_set1_epi16(10 | 1 << 8));
    __m512i fours = _mm512_madd_epi16(pairs, _mm512_set1_epi32(100 | 1 << 16));
    return _mm512_mul_epu32(fours, _mm512_set1_epi64(10000)) + _mm512_srli_epi64(fours, 32);
}

FIELDS_INLINE __mmask8 fields_not_digits(__m512i characters) {
    __m512i excess = _mm512_subs_epu8(characters, FIELDS_BYTES(9));
    return _mm512_test_epi64_mask(excess, excess);
}

/* Return each field's exponent, or 0, and move `ends` to its letter. */
FIELDS_INLINE __m512i fields_exponents(const __m512i *text, __m512i before, __m512i *ends, __mmask8 *failed) {
    __m512i word = fields_pick_after(text, _mm512_sub_epi8(*ends, FIELDS_DISTANCES(0)), before, 1);
    __mmask64 letters = _mm512_cmpeq_epi8_mask(word | FIELDS_BYTES(32), FIELDS_CHARACTER('E'));
    __m512i length = fields_sum(_mm512_maskz_mov_epi8(letters, FIELDS_DISTANCES(0))); /* with the letter */
    *ends = _mm512_sub_epi8(*ends, length);
    __m512i sign = fields_pick(text, _mm512_add_epi8(*ends, FIELDS_BYTES(1)), 1);
    __mmask8 down = _mm512_cmpeq_epi64_mask(sign, FIELDS_CHARACTER('-'));
    __mmask8 has_sign = down | _mm512_cmpeq_epi64_mask(sign, FIELDS_CHARACTER('+'));
    __m512i count = _mm512_sub_epi8(length, _mm512_mask_mov_epi64(FIELDS_BYTES(1), has_sign, FIELDS_BYTES(2)));
    /* Of two letters, one at least is left among the digits. */
    __m512i digits = _mm512_maskz_mov_epi8(_mm512_cmple_epi8_mask(FIELDS_DISTANCES(0), count), word);
    *failed |= fields_not_digits(digits);
    *failed |= _mm512_mask_cmple_epi64_mask(_mm512_test_epi64_mask(length, length), count, _mm512_setzero_si512());
    __m512i value = fields_value_of_word(digits);
    return _mm512_mask_sub_epi64(value, down, _mm512_setzero_si512(), value);
}

/* Return the entries of a table of powers for `exponents`, which are in range. */
FIELDS_INLINE __m512d fields_look_up(const double *table, __m512i exponents) {
    __m512i near = exponents + 31;
    if (_mm512_cmpgt_epu64_mask(near, _mm512_set1_epi64(31)))
        return _mm512_i64gather_pd(exponents, table + NUMBER_RANGE, 8);
    const double *from = table + NUMBER_RANGE - 31; /* a gather is slow, and most exponents are these 32 */
    __m512d lower = _mm512_permutex2var_pd(_mm512_loadu_pd(from), near, _mm512_loadu_pd(from + 8));
    __m512d upper = _mm512_permutex2var_pd(_mm512_loadu_pd(from + 16), near, _mm512_loadu_pd(from + 24));
    return _mm512_mask_mov_pd(lower, _mm512_test_epi64_mask(near, _mm512_set1_epi64(16)), upper);
}

/* Return the doubles nearest to digits * 10^exponents. The product is computed as the sum of two doubles, with an error
 * below 2^-100 of it. A lane fails unless it rounds alike with more than that added and taken away. */
FIELDS_INLINE __m512d fields_scaled(__m512i digits, __m512i exponents, __mmask8 *failed) {
    __mmask8 in_range = _mm512_cmple_epu64_mask(_mm512_abs_epi64(exponents), _mm512_set1_epi64(NUMBER_RANGE));
    exponents = _mm512_maskz_mov_epi64(in_range, exponents);
    __m512d power = fields_look_up(fields_power_high, exponents);
    __m512d high = _mm512_cvtepu64_pd(digits);
    __m512d low = _mm512_cvtepi64_pd(_mm512_sub_epi64(digits, _mm512_cvttpd_epu64(high)));
    /* With its rounding stated, the compiler cannot fuse this product into the sums below. */
    __m512d product = _mm512_mul_round_pd(high, power, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m512d rest = _mm512_fmadd_pd(low, power, _mm512_fmsub_pd(high, power, product));
    rest = _mm512_fmadd_pd(high, fields_look_up(fields_power_low, exponents), rest);
    __m512d margin = product * 0x1p-95;
    __m512d value = product + (rest + margin);
    *failed |= ~in_range | _mm512_cmpneq_pd_mask(value, product + (rest - margin));
    return value;
}

/* Convert the fields that lie between the places `before` and `ends`. Mark in `failed` those that it cannot. */
FIELDS_INLINE __m512d fields_convert_eight(
    const __m512i *text, __m512i before, __m512i ends, __mmask8 *failed, const int wide
) {
    const int words = wide ? 3 : 2;
    __m512i starts = _mm512_add_epi8(before, FIELDS_BYTES(1));
    if (wide) {
        __mmask8 spaced = _mm512_mask_cmpeq_epi64_mask(
            _mm512_cmpneq_epi64_mask(starts, ends), fields_pick(text, starts, wide), FIELDS_CHARACTER(' ')
        );
        before = _mm512_mask_mov_epi64(before, spaced, starts);
        starts = _mm512_add_epi8(before, FIELDS_BYTES(1));
    }
    __mmask8 empty = _mm512_cmpeq_epi64_mask(starts, ends);
    __mmask8 negative = _mm512_cmpeq_epi64_mask(fields_pick(text, starts, wide), FIELDS_CHARACTER('-'));
    __mmask8 wrong = 0;
    before = _mm512_mask_mov_epi64(before, negative, starts);
    __m512i exponents = wide ? fields_exponents(text, before, &ends, &wrong) : _mm512_setzero_si512();

    __m512i places[3], points = _mm512_setzero_si512();
#pragma GCC unroll 3
    for (int word = 0; word < words; word++) {
        places[word] = _mm512_sub_epi8(ends, FIELDS_DISTANCES(word));
        __mmask64 inside = _mm512_cmpgt_epi8_mask(places[word], before);
        __m512i characters = fields_pick(text, places[word], wide);
        __mmask64 found = _mm512_mask_cmpeq_epi8_mask(inside, characters, FIELDS_CHARACTER('.'));
        points = _mm512_mask_add_epi8(points, found, points, FIELDS_RANKS(word));
    }
    __m512i point = fields_sum(points); /* its rank, or 0 */

    /* The characters before the point move up over it. Of two points, one at least is left among the digits. */
    __m512i parts[3], largest = _mm512_setzero_si512();
#pragma GCC unroll 3
    for (int word = 0; word < words; word++) {
        __mmask64 moved = _mm512_cmple_epu8_mask(FIELDS_RANKS(word), point);
        places[word] = _mm512_mask_sub_epi8(places[word], moved, places[word], FIELDS_BYTES(1));
        __m512i digits = fields_pick_after(text, places[word], before, wide);
        largest = _mm512_max_epu8(largest, digits);
        parts[word] = fields_value_of_word(digits);
    }
    __mmask8 has_digit = _mm512_movepi64_mask(_mm512_sub_epi8(before, places[0]));
    wrong |= fields_not_digits(largest) | ~has_digit;
    __m512i digits = _mm512_mul_epu32(parts[1], _mm512_set1_epi64(100000000)) + parts[0];
    __m512i decimals = -point & 31;

    __m512d values;
    if (wide) {
        wrong |= _mm512_cmpgt_epi64_mask(_mm512_sub_epi8(ends, before), FIELDS_BYTES(8 * words + 1));
        wrong |= _mm512_cmpge_epu64_mask(parts[2], _mm512_set1_epi64(1000));
        digits = _mm512_add_epi64(digits, _mm512_mullo_epi64(parts[2], _mm512_set1_epi64(10000000000000000)));
        values = fields_scaled(digits, exponents - decimals, &wrong);
    } else { /* 15 digits are an exact double, so this rounds once */
        __m512d tens = _mm512_permutex2var_pd(_mm512_loadu_pd(number_tens), decimals, _mm512_loadu_pd(number_tens + 8));
        values = _mm512_cvtepi64_pd(digits) / tens;
    }
    *failed = wrong & ~empty;
    values = _mm512_mask_or_pd(values, negative, values, _mm512_set1_pd(-0.0));
    return _mm512_mask_mov_pd(values, empty, _mm512_set1_pd(NAN));
}

/* Find where up to `most` fields end, and return their count. `ends[0]` is the place before the first field, and eight
 * empty fields follow the last. Places are kept modulo 256, so the search stops at 64 bytes without a comma. */
FIELDS_INLINE ptrdiff_t fields_find_ends(
    const uint8_t *block, const uint8_t *end, const uint8_t *readable, ptrdiff_t most, uint8_t *ends
) {
    const int64_t first = 0x0706050403020100, eight = 0x0808080808080808;
    __m512i places = _mm512_setr_epi64(0, eight, 2 * eight, 3 * eight, 4 * eight, 5 * eight, 6 * eight, 7 * eight);
    places += first;
    ptrdiff_t count = 0;
    ends[0] = 255;
    for (; count < most && block <= end; block += 64, places = _mm512_add_epi8(places, FIELDS_BYTES(64))) {
        uint64_t commas = _mm512_cmpeq_epi8_mask(fields_load(block, readable), FIELDS_BYTES(','));
        if (end - block < 64) commas = _bzhi_u64(commas, end - block) | 1ull << (end - block);
        if (!commas) break;
        _mm512_storeu_si512(ends + 1 + count, _mm512_mask_compress_epi8(places, commas, places));
        count += _mm_popcnt_u64(commas);
    }
    count = count < most ? count : most;
    __m128i following = _mm_add_epi8(_mm_set1_epi8(ends[count] + 1), _mm_cvtsi64_si128(first));
    _mm_storel_epi64((__m128i *)(ends + 1 + count), following);
    return count;
}

/* Parse the `failed` ones of `count` fields one by one. Move the cursor past those that have a value until the
 * first that has none, and return their count. */
static int fields_mend(
    const uint8_t **cursor, const uint8_t *ends, int count, unsigned failed, double *out, fields_fallback fallback
) {
    for (int i = 0; i < count; i++) {
        const uint8_t *stop = *cursor + (uint8_t)(ends[i + 1] - ends[i]) - 1;
        if (failed >> i & 1 && !fallback(*cursor, stop, out + i)) return i;
        *cursor = stop + 1;
    }
    return count;
}

/* Convert the eight fields from `at` on, which have the places `ends`. Return a bit for each that it cannot. */
FIELDS_INLINE __mmask8 fields_group(
    const uint8_t *at, const uint8_t *readable, const uint8_t *ends, __m512d *values, const int wide
) {
    __m512i before = fields_spread(ends);
    __m512i after = fields_spread(ends + 1);
    if (_mm512_cmpgt_epu8_mask(_mm512_sub_epi8(after, before), FIELDS_BYTES(1 + (wide ? FIELDS_WIDE : FIELDS_NARROW))))
        return 0xFF;
    const int vectors = wide ? 4 : 2;
    __m512i text[4], origin = FIELDS_BYTES(ends[0]);
    if (wide) origin = _mm512_mask_mov_epi64(origin, 0xF0, FIELDS_BYTES(ends[4]));
    origin = _mm512_add_epi8(origin, FIELDS_BYTES(1));
#pragma GCC unroll 4
    for (int i = 0; i < vectors; i++)
        text[i] = fields_load(at + (uint8_t)(ends[i / 2 * 4] - ends[0]) + i % 2 * 64, readable) ^ FIELDS_BYTES('0');
    __mmask8 failed;
    before = _mm512_sub_epi8(before, origin);
    after = _mm512_sub_epi8(after, origin);
    *values = fields_convert_eight(text, before, after, &failed, wide);
    return failed;
}

/* Convert groups from field `done` on, up to `count` or until one has a field that fails. Return the new `done`. */
FIELDS_INLINE ptrdiff_t fields_groups(
    const uint8_t **cursor, const uint8_t *readable, const uint8_t *ends, ptrdiff_t done, ptrdiff_t count, double *out,
    unsigned *failed, const int wide
) {
    const uint8_t *at = *cursor;
    __m512d values = _mm512_setzero_pd();
    __mmask8 wrong = 0;
    while (done < count) {
        ptrdiff_t taken = count - done < 8 ? count - done : 8;
        wrong = fields_group(at, readable, ends + done, &values, wide);
        if (taken == 8)
            _mm512_storeu_pd(out + done, values);
        else
            _mm512_mask_storeu_pd(out + done, _bzhi_u32(0xFF, taken), values);
        if (wrong) break;
        at += (uint8_t)(ends[done + taken] - ends[done] - 1) + 1;
        done += taken;
    }
    *cursor = at;
    *failed = wrong;
    return done;
}

FIELDS_512 static ptrdiff_t fields_parse_by_eight(
    const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, double *out, ptrdiff_t most,
    fields_fallback fallback
) {
    uint8_t ends[1 + FIELDS_FOUND_AT_ONCE + 64];
    ptrdiff_t total = 0, count;
    enum { NARROW, WIDE, ONE_BY_ONE } form = NARROW;
    do {
        count = most - total < FIELDS_FOUND_AT_ONCE ? most - total : FIELDS_FOUND_AT_ONCE;
        count = fields_find_ends(*cursor, end, readable, count, ends);
        for (ptrdiff_t done = 0; done < count;) {
            unsigned failed = 0xFF;
            if (form == NARROW) done = fields_groups(cursor, readable, ends, done, count, out + total, &failed, 0);
            if (form == WIDE) done = fields_groups(cursor, readable, ends, done, count, out + total, &failed, 1);
            /* One odd field is not worth the wide form, which takes three times as long, for the rest of the run. */
            if (form == NARROW && failed & (failed - 1)) {
                form = WIDE;
            } else if (failed) {
                if (failed == 0xFF && !done) form = ONE_BY_ONE; /* as when every field is in quotes */
                int group = count - done < 8 ? count - done : 8;
                int mended = fields_mend(cursor, ends + done, group, failed, out + total + done, fallback);
                done += mended;
                if (mended < group) return total + done;
            }
        }
        total += count;
    } while (count == FIELDS_FOUND_AT_ONCE);
    return total;
}
