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

enum { CRC_TABLES, CRC_HARDWARE, CRC_WIDE, CRC_WIDEST };
enum { CRC_STRIPE = 256 };

typedef struct {
    uint32_t polynomial;
    int castagnoli;
    uint32_t table[8][256];
    uint32_t zeros[8][256]; /* zeros[d][k] = x^(8 * k * 256^d): what a run of zero bytes multiplies a state by */
    uint64_t fold16[2], fold64[2], fold128[2], fold256[2], past_stripes[2], stripe[2], two_stripes[2];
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
    crc_fold_constants(kind, kind->fold64, 64);
    crc_fold_constants(kind, kind->fold128, 128);
    crc_fold_constants(kind, kind->fold256, 256);
    crc_fold_constants(kind, kind->past_stripes, 128 + 3 * CRC_STRIPE);
    crc_fold_constants(kind, kind->stripe, CRC_STRIPE);
    crc_fold_constants(kind, kind->two_stripes, 2 * CRC_STRIPE);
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
#include <cpuid.h>
#include <immintrin.h>

#define CRC_SSE __attribute__((target("sse4.2,pclmul")))
#define CRC_AVX __attribute__((target("sse4.2,pclmul,avx2,vpclmulqdq")))
#define CRC_AVX512 __attribute__((target("sse4.2,pclmul,avx512f,vpclmulqdq")))
#define CRC_LOAD16(p) _mm_loadu_si128((const __m128i *)(p))
#define CRC_LOAD32(p) _mm256_loadu_si256((const __m256i *)(p))
#define CRC_FOLD16(x, k, next) (_mm_clmulepi64_si128(x, k, 0x00) ^ _mm_clmulepi64_si128(x, k, 0x11) ^ (next))
#define CRC_FOLD32(x, k, next) (_mm256_clmulepi64_epi128(x, k, 0x00) ^ _mm256_clmulepi64_epi128(x, k, 0x11) ^ (next))
#define CRC_FOLD64(x, k, next) /* 0x96 is the exclusive or of three */ \
    _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(x, k, 0x00), _mm512_clmulepi64_epi128(x, k, 0x11), next, 0x96)

static int crc_best_level(void) {
    unsigned a, b, c = 0, d;
    if (!__builtin_cpu_supports("sse4.2") || !__builtin_cpu_supports("pclmul")) return CRC_TABLES;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    if (!__builtin_cpu_supports("avx2") || !(c & bit_VPCLMULQDQ)) return CRC_HARDWARE;
    /* Zen 4 splits a 512-bit product in two, so the widest code gains nothing there and lacks the stripes. */
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_is("intel") ? CRC_WIDEST : CRC_WIDE;
}

/* x86 has an instruction for CRC-32C only. */
CRC_SSE static uint32_t crc_short(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    if (!kind->castagnoli) return crc_by_tables(kind, state, p, n);
    for (; n >= 8; p += 8, n -= 8) state = (uint32_t)_mm_crc32_u64(state, crc_load(p));
    for (; n; p++, n--) state = _mm_crc32_u8(state, *p);
    return state;
}

/* Combine the states of three consecutive stripes into the state after all of them. */
CRC_SSE static inline uint32_t crc_join(const crc_kind *kind, uint64_t a, uint64_t b, uint64_t c) {
    __m128i moved = _mm_clmulepi64_si128(_mm_cvtsi64_si128(a), CRC_LOAD16(kind->two_stripes), 0x10) ^
                    _mm_clmulepi64_si128(_mm_cvtsi64_si128(b), CRC_LOAD16(kind->stripe), 0x10);
    return (uint32_t)(_mm_crc32_u64(0, _mm_cvtsi128_si64(moved)) ^ c);
}

/* The CRC instruction has a latency of three cycles and a throughput of one, so three stripes run side by side. */
CRC_SSE static uint32_t crc_striped(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    for (; n >= 3 * CRC_STRIPE; p += 3 * CRC_STRIPE, n -= 3 * CRC_STRIPE) {
        uint64_t a = state, b = 0, c = 0;
        for (int i = 0; i < CRC_STRIPE; i += 8) {
            a = _mm_crc32_u64(a, crc_load(p + i));
            b = _mm_crc32_u64(b, crc_load(p + i + CRC_STRIPE));
            c = _mm_crc32_u64(c, crc_load(p + i + 2 * CRC_STRIPE));
        }
        state = crc_join(kind, a, b, c);
    }
    return crc_short(kind, state, p, n);
}

/* Fold the lanes and the rest of the input into 16 bytes that have the same checksum as all of it. */
CRC_SSE static uint32_t crc_finish(const crc_kind *kind, const __m128i *lanes, int count, const uint8_t *p, size_t n) {
    __m128i k = CRC_LOAD16(kind->fold16), x = lanes[0];
    for (int i = 1; i < count; i++) x = CRC_FOLD16(x, k, lanes[i]);
    for (; n >= 16; p += 16, n -= 16) x = CRC_FOLD16(x, k, CRC_LOAD16(p));
    return crc_short(kind, crc_short(kind, 0, (const uint8_t *)&x, 16), p, n);
}

CRC_SSE static uint32_t crc_folded(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    __m128i k = CRC_LOAD16(kind->fold64), a = CRC_LOAD16(p) ^ _mm_cvtsi32_si128((int)state);
    __m128i b = CRC_LOAD16(p + 16), c = CRC_LOAD16(p + 32), d = CRC_LOAD16(p + 48);
    for (p += 64, n -= 64; n >= 64; p += 64, n -= 64) {
        a = CRC_FOLD16(a, k, CRC_LOAD16(p));
        b = CRC_FOLD16(b, k, CRC_LOAD16(p + 16));
        c = CRC_FOLD16(c, k, CRC_LOAD16(p + 32));
        d = CRC_FOLD16(d, k, CRC_LOAD16(p + 48));
    }
    __m128i lanes[4] = {a, b, c, d};
    return crc_finish(kind, lanes, 4, p, n);
}

CRC_AVX static uint32_t crc_folded_wide(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    __m256i k = _mm256_broadcastsi128_si256(CRC_LOAD16(kind->fold128));
    __m256i a = CRC_LOAD32(p) ^ _mm256_set_epi64x(0, 0, 0, state);
    __m256i b = CRC_LOAD32(p + 32), c = CRC_LOAD32(p + 64), d = CRC_LOAD32(p + 96);
    p += 128, n -= 128;
    /* Folding and the CRC-32C instruction use different units, so both run at once. A block is seven folds, three
     * stripes, and an eighth fold that jumps over the stripes and takes in their state. */
    enum { FOLDED = 7 * 128, BLOCK = FOLDED + 3 * CRC_STRIPE + 128 };
    for (; kind->castagnoli && n >= BLOCK; p += BLOCK, n -= BLOCK) {
        uint64_t x = 0, y = 0, z = 0;
#pragma GCC unroll 8
        for (int round = 0; round < 8; round++) {
#pragma GCC unroll 4
            for (int word = 0; word < CRC_STRIPE / 64; word++) {
                const uint8_t *at = p + FOLDED + round * (CRC_STRIPE / 8) + 8 * word;
                x = _mm_crc32_u64(x, crc_load(at));
                y = _mm_crc32_u64(y, crc_load(at + CRC_STRIPE));
                z = _mm_crc32_u64(z, crc_load(at + 2 * CRC_STRIPE));
            }
#pragma GCC unroll 4
            for (int line = 0; line < 4; line++) /* the CPU's own prefetcher cannot follow four short streams */
                __builtin_prefetch(p + 2 * BLOCK + round * (BLOCK / 8) + 64 * line);
            const uint8_t *next = p + (round < 7 ? 128 * round : BLOCK - 128);
            __m256i by = round < 7 ? k : _mm256_broadcastsi128_si256(CRC_LOAD16(kind->past_stripes));
            a = CRC_FOLD32(a, by, CRC_LOAD32(next));
            b = CRC_FOLD32(b, by, CRC_LOAD32(next + 32));
            c = CRC_FOLD32(c, by, CRC_LOAD32(next + 64));
            d = CRC_FOLD32(d, by, CRC_LOAD32(next + 96));
        }
        a ^= _mm256_set_epi64x(0, 0, 0, crc_join(kind, x, y, z));
    }
    for (; n >= 128; p += 128, n -= 128) {
        __builtin_prefetch(p + 4096);
        __builtin_prefetch(p + 4096 + 64);
        a = CRC_FOLD32(a, k, CRC_LOAD32(p));
        b = CRC_FOLD32(b, k, CRC_LOAD32(p + 32));
        c = CRC_FOLD32(c, k, CRC_LOAD32(p + 64));
        d = CRC_FOLD32(d, k, CRC_LOAD32(p + 96));
    }
    __m256i lanes[4] = {a, b, c, d};
    _mm256_zeroupper();
    return crc_finish(kind, (const __m128i *)lanes, 8, p, n);
}

CRC_AVX512 static uint32_t crc_folded_widest(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    size_t lead = -(uintptr_t)p & 63; /* align first, or every load would straddle two cache lines */
    state = crc_short(kind, state, p, lead);
    const __m512i *line = (const __m512i *)(p + lead), k = _mm512_broadcast_i32x4(CRC_LOAD16(kind->fold256));
    __m512i a = line[0] ^ _mm512_set_epi64(0, 0, 0, 0, 0, 0, 0, state), b = line[1], c = line[2], d = line[3];
    for (line += 4, n -= lead + 256; n >= 256; line += 4, n -= 256) {
        for (int i = 0; i < 4; i++) __builtin_prefetch(line + 64 + i);
        a = CRC_FOLD64(a, k, line[0]);
        b = CRC_FOLD64(b, k, line[1]);
        c = CRC_FOLD64(c, k, line[2]);
        d = CRC_FOLD64(d, k, line[3]);
    }
    const __m512i by_line = _mm512_broadcast_i32x4(CRC_LOAD16(kind->fold64));
    a = CRC_FOLD64(a, by_line, b);
    a = CRC_FOLD64(a, by_line, c);
    a = CRC_FOLD64(a, by_line, d);
    _mm256_zeroupper();
    return crc_finish(kind, (const __m128i *)&a, 4, (const uint8_t *)line, n);
}

static inline uint32_t crc_advance(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    if (level == CRC_TABLES) return crc_by_tables(kind, state, p, n);
    if (n < 128) return crc_short(kind, state, p, n);
    if (level == CRC_WIDEST && n >= 1024) return crc_folded_widest(kind, state, p, n);
    if (level >= CRC_WIDE && n >= 512) return crc_folded_wide(kind, state, p, n);
    return kind->castagnoli ? crc_striped(kind, state, p, n) : crc_folded(kind, state, p, n);
}

#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>

static int crc_best_level(void) { return getauxval(AT_HWCAP) & HWCAP_CRC32 ? CRC_HARDWARE : CRC_TABLES; }

#define CRC_ARM(name, state, word) __asm__(".arch_extension crc\n" name " %w0, %w0, %x1" : "+r"(state) : "r"(word))

static inline uint32_t crc_advance(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    if (level != CRC_TABLES && kind->castagnoli)
        for (; n >= 8; p += 8, n -= 8) CRC_ARM("crc32cx", state, crc_load(p));
    else if (level != CRC_TABLES)
        for (; n >= 8; p += 8, n -= 8) CRC_ARM("crc32x", state, crc_load(p));
    return crc_by_tables(kind, state, p, n);
}

#else
static int crc_best_level(void) { return CRC_TABLES; }

static inline uint32_t crc_advance(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    return crc_by_tables(kind, state, p, n);
}
#endif
#endif
