/* Decimal text to the nearest double, for csvtext.pyx. */
#ifndef DLIO_NUMBERS_H
#define DLIO_NUMBERS_H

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

/* 10^q is mantissa * 2^(exponent - 127), with the mantissa's top bit set. That is too low by under 2^-114 of it. */
typedef struct {
    unsigned __int128 mantissa;
    int exponent;
} number_power;

enum { NUMBER_RANGE = 256 };
static number_power number_powers[2 * NUMBER_RANGE + 1]; /* of q, at NUMBER_RANGE + q */

static number_power number_normalised(unsigned __int128 mantissa, int exponent) {
    int shift = __builtin_clzll((uint64_t)(mantissa >> 64));
    return (number_power){mantissa << shift, exponent - shift};
}

static void number_prepare_powers(void) {
    number_power *power = number_powers + NUMBER_RANGE;
    power[0] = (number_power){(unsigned __int128)1 << 127, 0};
    for (int q = 1; q <= NUMBER_RANGE; q++) {
        power[q] = number_normalised((power[q - 1].mantissa >> 3) * 5, power[q - 1].exponent + 4);
        power[-q] = number_normalised(power[1 - q].mantissa / 5, power[1 - q].exponent - 1);
    }
}

/* Compute the double nearest to digits * 10^exponent. Return 0 if that is out of range, or too near a tie to tell. */
static inline int number_scaled(uint64_t digits, int64_t exponent, double *out) {
    if (digits <= (uint64_t)1 << 53 && exponent >= -22 && exponent <= 22) { /* one rounding, of exact operands */
        double ten = number_tens[exponent < 0 ? -exponent : exponent];
        *out = exponent < 0 ? (double)(int64_t)digits / ten : (double)(int64_t)digits * ten;
        return 1;
    }
    if (!digits || exponent < -NUMBER_RANGE || exponent > NUMBER_RANGE) return 0;
    const number_power *power = &number_powers[NUMBER_RANGE + exponent];
    int shift = __builtin_clzll(digits);
    unsigned __int128 factor = digits << shift;
    unsigned __int128 product = factor * (uint64_t)(power->mantissa >> 64) + (factor * (uint64_t)power->mantissa >> 64);
    int top = (int)(product >> 127);
    product += top ? 0 : product;
    /* The 64 bits after the 53 that are kept decide the rounding. They are too low by less than 16. */
    uint64_t rest = (uint64_t)(product >> 11);
    uint64_t bits = (uint64_t)(power->exponent + 63 + top - shift + 1022) << 52;
    bits += (uint64_t)(product >> 75) + (rest >> 63);
    memcpy(out, &bits, 8);
    return ((uint64_t)1 << 63) - rest > 1024;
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
    if (!number_scaled(digits, exponent, out)) return NULL;
    uint64_t bits;
    memcpy(&bits, out, 8);
    bits |= (uint64_t)negative << 63;
    memcpy(out, &bits, 8);
    return p;
}

/* Whether every byte is a digit or one of + , - . e E CR LF, as in a table of numbers alone. */
static inline int number_bytes_only(const uint8_t *p, size_t length) {
    typedef uint8_t bytes __attribute__((vector_size(16)));
    typedef uint64_t words __attribute__((vector_size(16)));
#define NUMBER_BYTE(c, offset) ((((offset) <= '9' - '+') & (c != '/')) | ((c | 32) == 'e') | (c == '\r') | (c == '\n'))
    for (; length >= 256; p += 256, length -= 256) {
        words all = {~0ull, ~0ull};
#pragma GCC unroll 16
        for (int at = 0; at < 256; at += 16) {
            bytes text;
            memcpy(&text, p + at, 16);
            all &= (words)NUMBER_BYTE(text, text - '+');
        }
        if (~(all[0] & all[1])) return 0;
    }
    for (; length; p++, length--)
        if (!NUMBER_BYTE(*p, (uint8_t)(*p - '+'))) return 0;
    return 1;
}

static locale_t number_locale;

static int number_prepare(void) {
    number_prepare_powers();
    return (number_locale = newlocale(LC_ALL_MASK, "C", 0)) != 0;
}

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
