/* Decimal text to the nearest double, for csvtext.pyx. */
#ifndef DLIO_NUMBERS_H
#define DLIO_NUMBERS_H

#include <float.h>
#include <locale.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static const double number_tens[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                     1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
static const uint64_t number_whole_tens[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};

/* Append the run of digits at p to *value, and return where it ends. Up to eight go at once, with no branch on how
 * many there are: such a branch is mispredicted at every field whose length differs from the one before. */
__attribute__((always_inline))
static inline const uint8_t *number_digits(const uint8_t *p, const uint8_t *end, uint64_t *value) {
    while (end - p >= 8) {
        uint64_t word;
        memcpy(&word, p, 8);
        word ^= 0x3030303030303030u;
        uint64_t others = (word | (word + 0x7676767676767676u)) & 0x8080808080808080u;
        int count = others ? __builtin_ctzll(others) >> 3 : 8;
        if (!count) return p;
        word <<= 64 - 8 * count;
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FFu;
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFFu;
        word = (word * 10000 + (word >> 32)) & 0xFFFFFFFFu;
        *value = *value * number_whole_tens[count] + word;
        p += count;
        if (count < 8) return p;
    }
    for (; p < end && (uint8_t)(*p - '0') < 10; p++) *value = *value * 10 + (*p - '0');
    return p;
}

/* Compute digits * 10^exponent if one correctly rounded operation on exact operands gives it. Else return 0. */
static inline int number_exactly(uint64_t digits, int64_t exponent, double *out) {
    if (exponent < -22 || exponent > 22) return 0;
    double ten = number_tens[exponent < 0 ? -exponent : exponent];
    if (digits <= (uint64_t)1 << 53) {
        *out = exponent < 0 ? (double)(int64_t)digits / ten : (double)(int64_t)digits * ten;
        return 1;
    }
#if LDBL_MANT_DIG == 64
    /* Rounding to 64 bits and then to 53 is right unless the first lands on a tie of the second. */
    long double wide = exponent < 0 ? (long double)digits / ten : (long double)digits * ten;
    uint64_t mantissa;
    memcpy(&mantissa, &wide, 8);
    *out = (double)wide;
    return (mantissa & 0x7FF) != 0x400;
#else
    return 0;
#endif
}

/* Parse the plain number at p and return where it ends, or NULL where number_slowly must decide. */
__attribute__((always_inline))
static inline const uint8_t *number_quickly(const uint8_t *p, const uint8_t *end, double *out) {
    if (p == end) return NULL;
    int negative = *p == '-';
    p += negative;
    const uint8_t *first = p;
    uint64_t digits = 0;
    int64_t exponent = 0;
    if (end - p >= 2 && p[1] == '.' && (uint8_t)(*p - '0') < 10)
        digits = *p++ - '0';
    else
        p = number_digits(p, end, &digits);
    int64_t count = p - first;
    if (p < end && *p == '.') {
        const uint8_t *fraction = p + 1;
        p = number_digits(fraction, end, &digits);
        exponent = fraction - p;
        count -= exponent;
    }
    if (!count) return NULL;
    for (; count > 19; first++) { /* more digits overflow 64 bits, unless they are leading zeros */
        if (*first != '0' && *first != '.') return NULL;
        count -= *first == '0';
    }
    if (p < end && (*p | 32) == 'e') {
        int down = ++p < end && *p == '-';
        p += p < end && (*p == '-' || *p == '+');
        const uint8_t *start = p;
        uint64_t power = 0;
        p = number_digits(p, end, &power);
        if (p == start || p - start > 4) return NULL;
        exponent += down ? -(int64_t)power : (int64_t)power;
    }
    if (!number_exactly(digits, exponent, out)) return NULL;
    uint64_t bits;
    memcpy(&bits, out, 8);
    bits |= (uint64_t)negative << 63;
    memcpy(out, &bits, 8);
    return p;
}

static locale_t number_locale;

static int number_prepare(void) { return (number_locale = newlocale(LC_ALL_MASK, "C", 0)) != 0; }

/* Whether all of the text is one decimal number, an infinity or a NaN. */
static int number_slowly(const uint8_t *p, const uint8_t *end, double *out) {
    char text[512], *stop;
    size_t length = end - p;
    if (length >= sizeof text) return 0;
    memcpy(text, p, length);
    text[length] = 0;
    *out = strtod_l(text, &stop, number_locale);
    return length && stop == text + length && !strpbrk(text, "xX(");
}
#endif
