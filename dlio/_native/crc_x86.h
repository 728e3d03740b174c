/* The x86-64 part of crc.h. */
#include <immintrin.h>

#include "cpu.h"

#define CRC_SSE __attribute__((target("sse4.2,pclmul")))
#define CRC_AVX __attribute__((target("sse4.2,pclmul,avx2,vpclmulqdq")))
#define CRC_AVX512 __attribute__((target("sse4.2,pclmul,avx512f,avx512bw,avx512vbmi2,vpclmulqdq")))
#define CRC_LOAD16(p) _mm_loadu_si128((const __m128i *)(p))
#define CRC_LOAD32(p) _mm256_loadu_si256((const __m256i *)(p))
#define CRC_LOAD64(p) _mm512_loadu_si512(p)
#define CRC_FOLD16(x, k, next) (_mm_clmulepi64_si128(x, k, 0x00) ^ _mm_clmulepi64_si128(x, k, 0x11) ^ (next))
#define CRC_FOLD32(x, k, next) (_mm256_clmulepi64_epi128(x, k, 0x00) ^ _mm256_clmulepi64_epi128(x, k, 0x11) ^ (next))
#define CRC_FOLD64(x, k, next) /* 0x96 is the exclusive or of three */ \
    _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(x, k, 0x00), _mm512_clmulepi64_epi128(x, k, 0x11), next, 0x96)

static int crc_best_level(void) {
    const cpu_features cpu = cpu_detect();
    if (!cpu.pclmul) return CRC_TABLES;
    if (!cpu.avx2 || !cpu.vpclmul) return CRC_HARDWARE;
    if (!cpu.avx512) return CRC_WIDE;
    if (!cpu.amd_family) return CRC_WIDEST;
    /* Zen 4 splits a 512-bit product in two, so the widest code gains nothing there. Zen 5 does not, and it starts
     * three CRC-32C instructions in a cycle where other CPUs start one. */
    return cpu.amd_family >= CPU_ZEN_5 ? CRC_WIDEST_MIXED : CRC_WIDE;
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
    enum { LINES = CRC_STRIPE / 64 };
    __m128i moved = _mm_clmulepi64_si128(_mm_cvtsi64_si128(a), CRC_LOAD16(kind->fold_lines[2 * LINES]), 0x10) ^
                    _mm_clmulepi64_si128(_mm_cvtsi64_si128(b), CRC_LOAD16(kind->fold_lines[LINES]), 0x10);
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
    __m128i k = CRC_LOAD16(kind->fold_lines[1]), a = CRC_LOAD16(p) ^ _mm_cvtsi32_si128((int)state);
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
    __m256i k = _mm256_broadcastsi128_si256(CRC_LOAD16(kind->fold_lines[2]));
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

/* Return the 64 bytes at p, with a state taken into the first four. */
CRC_AVX512 static inline __m512i crc_line(const uint8_t *p, uint32_t state) {
    return CRC_LOAD64(p) ^ _mm512_zextsi128_si512(_mm_cvtsi32_si128((int)state));
}

CRC_AVX512 static inline __m512i crc_by_lines(const crc_kind *kind, int lines) {
    return _mm512_broadcast_i32x4(CRC_LOAD16(kind->fold_lines[lines]));
}

/* Fold 128 bytes or more, in lines of 64. If `mixed`, every other line goes through the CRC-32C instruction instead,
 * which runs on other units, and its state enters the line after it. Memory is still read in one stream. */
CRC_AVX512 __attribute__((always_inline))
static inline uint32_t crc_lines(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n, const int mixed) {
    const int lines = 1 + mixed;
    const ptrdiff_t step = 64 * lines;
    const uint8_t *end = p + n;

    /* Zeros before the data change nothing, so they fill the odd bytes up to a line, with no branch on their count. */
    size_t odd = n % 64;
    __m512i head = _mm512_maskz_expand_epi8(~(~0ull >> odd), crc_line(p, state));
    uint32_t state_left = odd < 4 ? state >> 8 * odd : 0;
    __m512i d = CRC_FOLD64(head, crc_by_lines(kind, 1), crc_line(p + odd, state_left));
    p += odd + 64;

    if (end - p >= 4 * step) {
        const __m512i k = crc_by_lines(kind, 4 * lines);
        __m512i a = _mm512_setzero_si512(), b = a, c = a;
        do {
            uint64_t states[4] = {0};
#pragma GCC unroll 8
            for (int line = 0; line < 4 * lines; line++) __builtin_prefetch(p + 4096 + 64 * line);
#pragma GCC unroll 8
            for (int word = 0; word < 8 * mixed; word++)
#pragma GCC unroll 4
                for (int i = 0; i < 4; i++) states[i] = _mm_crc32_u64(states[i], crc_load(p + i * step + 8 * word));
            a = CRC_FOLD64(a, k, crc_line(p + step - 64, states[0]));
            b = CRC_FOLD64(b, k, crc_line(p + 2 * step - 64, states[1]));
            c = CRC_FOLD64(c, k, crc_line(p + 3 * step - 64, states[2]));
            d = CRC_FOLD64(d, k, crc_line(p + 4 * step - 64, states[3]));
            p += 4 * step;
        } while (end - p >= 4 * step);
        d = CRC_FOLD64(c, crc_by_lines(kind, lines), d);
        d = CRC_FOLD64(b, crc_by_lines(kind, 2 * lines), d);
        d = CRC_FOLD64(a, crc_by_lines(kind, 3 * lines), d);
    }
    for (; mixed && end - p >= 128; p += 128) {
        uint64_t skipped = 0;
#pragma GCC unroll 8
        for (int word = 0; word < 8; word++) skipped = _mm_crc32_u64(skipped, crc_load(p + 8 * word));
        d = CRC_FOLD64(d, crc_by_lines(kind, 2), crc_line(p + 64, skipped));
    }
    for (; p < end; p += 64) d = CRC_FOLD64(d, crc_by_lines(kind, 1), CRC_LOAD64(p));

    d = CRC_FOLD64(d, CRC_LOAD64(kind->to_last_lane), _mm512_maskz_mov_epi64(0xC0, d));
    __m256i half = _mm512_castsi512_si256(d) ^ _mm512_extracti64x4_epi64(d, 1);
    __m128i lane = _mm256_castsi256_si128(half) ^ _mm256_extracti128_si256(half, 1);
    if (kind->castagnoli) return (uint32_t)_mm_crc32_u64(_mm_crc32_u64(0, lane[0]), lane[1]);
    const uint64_t words[2] = {lane[0], lane[1]};
    _mm256_zeroupper();
    return crc_by_tables(kind, 0, (const uint8_t *)words, 16);
}

CRC_AVX512 static uint32_t crc_folded_widest(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    return crc_lines(kind, state, p, n, 0);
}

CRC_AVX512 static uint32_t crc_mixed_widest(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    return crc_lines(kind, state, p, n, 1);
}

static inline uint32_t crc_widest(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    /* Lines are counted from the end. A long input is cut where a cache line ends, so that no load straddles two. */
    size_t tail = n >= 4096 ? (uintptr_t)(p + n) % 64 : 0;
    int mixed = level == CRC_WIDEST_MIXED && kind->castagnoli && n >= 640;
    state = (mixed ? crc_mixed_widest : crc_folded_widest)(kind, state, p, n - tail);
    return tail ? crc_short(kind, state, p + n - tail, tail) : state;
}

static inline uint32_t crc_advance(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    if (level == CRC_TABLES) return crc_by_tables(kind, state, p, n);
    if (n < 128) return crc_short(kind, state, p, n);
    if (level >= CRC_WIDEST) return crc_widest(kind, level, state, p, n);
    if (level == CRC_WIDE && n >= 512) return crc_folded_wide(kind, state, p, n);
    return kind->castagnoli ? crc_striped(kind, state, p, n) : crc_folded(kind, state, p, n);
}
