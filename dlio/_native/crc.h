/* CRC-32C (TFRecord) and CRC-32 (zip). The instructions are picked at run time; tables serve everywhere else.
 *
 * Polynomials are reflected: bit 31 is x^0. A "state" is the shift register, without the inversions at either end.
 */
#ifndef DLIO_CRC_H
#define DLIO_CRC_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "dlio needs a little-endian machine"
#endif

/* The levels of instructions. A CPU that has one has all those before it. */
enum { CRC_TABLES, CRC_HARDWARE, CRC_WIDE, CRC_WIDEST, CRC_WIDEST_MIXED };
enum { CRC_STRIPE = 256 };

typedef struct {
    uint32_t polynomial;
    int castagnoli;
    uint32_t table[8][256];
    uint32_t zeros[8][256]; /* zeros[d][k] = x^(8 * k * 256^d): what a run of zero bytes multiplies a state by */
    uint64_t fold16[2], past_stripes[2];
    uint64_t fold_lines[9][2]; /* fold_lines[k] moves 16 bytes forward by 64 k */
    uint64_t to_last_lane[4][2]; /* moves each 16 of 64 bytes onto the last 16, for which it is zero */
} crc_kind;

static inline uint64_t crc_load(const uint8_t *p) {
    uint64_t word;
    memcpy(&word, p, 8);
    return word;
}

static uint32_t crc_multiply(const crc_kind *kind, uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1) {
        product ^= b & -(a >> 31);
        b = (b >> 1) ^ (kind->polynomial & -(b & 1));
    }
    return product;
}

/* The state after `count` more zero bytes. */
static uint32_t crc_shift(const crc_kind *kind, uint32_t state, uint64_t count) {
    for (int digit = 0; count; digit++, count >>= 8)
        if (count & 255) state = crc_multiply(kind, kind->zeros[digit][count & 255], state);
    return state;
}

/* Moving 16 bytes forward by `distance` multiplies their halves by x^(8 distance + 64) and x^(8 distance). A carry-less
 * product of a reflected 64-bit half and a 32-bit constant comes out x^33 too high, so the constants are x^33 lower. */
static void crc_fold_constants(const crc_kind *kind, uint64_t *pair, int distance) {
    const uint32_t x7 = 1u << 24;
    pair[0] = crc_shift(kind, x7, distance + 3);
    pair[1] = crc_shift(kind, x7, distance - 5);
}

static void crc_prepare(crc_kind *kind, int castagnoli) {
    const uint32_t one = 1u << 31;
    uint32_t unit = one >> 8;
    kind->castagnoli = castagnoli;
    kind->polynomial = castagnoli ? 0x82F63B78u : 0xEDB88320u;
    for (int k = 0; k < 256; k++) kind->table[0][k] = crc_multiply(kind, unit, k);
    for (int slice = 1; slice < 8; slice++)
        for (int k = 0; k < 256; k++) {
            uint32_t before = kind->table[slice - 1][k];
            kind->table[slice][k] = (before >> 8) ^ kind->table[0][before & 255];
        }
    for (int digit = 0; digit < 8; digit++) {
        uint32_t power = one;
        for (int k = 0; k < 256; k++) {
            kind->zeros[digit][k] = power;
            power = crc_multiply(kind, power, unit);
        }
        unit = power;
    }
    crc_fold_constants(kind, kind->fold16, 16);
    crc_fold_constants(kind, kind->past_stripes, 128 + 3 * CRC_STRIPE);
    for (int lines = 1; lines < 9; lines++) crc_fold_constants(kind, kind->fold_lines[lines], 64 * lines);
    for (int lane = 0; lane < 3; lane++) crc_fold_constants(kind, kind->to_last_lane[lane], 48 - 16 * lane);
    memset(kind->to_last_lane[3], 0, 16);
}

static uint32_t crc_by_tables(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    const uint32_t(*t)[256] = kind->table;
    for (; n >= 8; p += 8, n -= 8) {
        uint64_t w = crc_load(p) ^ state;
        state = t[7][w & 255] ^ t[6][w >> 8 & 255] ^ t[5][w >> 16 & 255] ^ t[4][w >> 24 & 255] ^
                t[3][w >> 32 & 255] ^ t[2][w >> 40 & 255] ^ t[1][w >> 48 & 255] ^ t[0][w >> 56];
    }
    for (; n; p++, n--) state = (state >> 8) ^ t[0][(state ^ *p) & 255];
    return state;
}

#if defined(__x86_64__)
#include "crc_x86.h"
#elif defined(__aarch64__)
#include "crc_arm.h"
#else
static int crc_best_level(void) { return CRC_TABLES; }

static inline uint32_t crc_advance(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    return crc_by_tables(kind, state, p, n);
}
#endif
#endif
