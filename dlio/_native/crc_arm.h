/* The aarch64 part of crc.h. CRC_HARDWARE is the CRC instructions, and CRC_WIDE adds folding with PMULL.
 *
 * Both are optional in ARMv8.0. They are in assembly, since compilers disagree on how a function enables them.
 */
#include <arm_neon.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>

#define CRC_ARM(instruction, state, value) __asm__(".arch_extension crc\n" instruction : "+r"(state) : "r"(value))
#define CRC_PMULL(instruction, product, x, k) \
    __asm__(".arch_extension crypto\n" instruction : "=w"(product) : "w"(x), "w"(k))

enum { CRC_LANES = 8 };

static int crc_best_level(void) {
    unsigned long features = getauxval(AT_HWCAP);
    if (!(features & HWCAP_CRC32)) return CRC_TABLES;
    return features & HWCAP_PMULL ? CRC_WIDE : CRC_HARDWARE;
}

static inline uint32_t crc_short(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    if (kind->castagnoli) {
        for (; n >= 8; p += 8, n -= 8) CRC_ARM("crc32cx %w0, %w0, %x1", state, crc_load(p));
        for (; n; p++, n--) CRC_ARM("crc32cb %w0, %w0, %w1", state, (uint32_t)*p);
    } else {
        for (; n >= 8; p += 8, n -= 8) CRC_ARM("crc32x %w0, %w0, %x1", state, crc_load(p));
        for (; n; p++, n--) CRC_ARM("crc32b %w0, %w0, %w1", state, (uint32_t)*p);
    }
    return state;
}

static inline uint8x16_t crc_fold(uint8x16_t x, const uint64x2_t k, uint8x16_t next) {
    uint8x16_t low, high;
    CRC_PMULL("pmull %0.1q, %1.1d, %2.1d", low, x, k);
    CRC_PMULL("pmull2 %0.1q, %1.2d, %2.2d", high, x, k);
    return veorq_u8(veorq_u8(low, next), high);
}

/* Fold at least CRC_LANES lanes of 16 bytes into one that has the same checksum as all of them. */
static uint32_t crc_folded(const crc_kind *kind, uint32_t state, const uint8_t *p, size_t n) {
    enum { STEP = 16 * CRC_LANES, HALF = CRC_LANES / 2 };
    const uint64x2_t k = vld1q_u64(kind->fold_lines[STEP / 64]);
    uint8x16_t lanes[CRC_LANES];
#pragma GCC unroll 8
    for (int i = 0; i < CRC_LANES; i++) lanes[i] = vld1q_u8(p + 16 * i);
    lanes[0] = veorq_u8(lanes[0], vreinterpretq_u8_u32(vsetq_lane_u32(state, vdupq_n_u32(0), 0)));
    for (p += STEP, n -= STEP; n >= STEP; p += STEP, n -= STEP)
#pragma GCC unroll 8
        for (int i = 0; i < CRC_LANES; i++) lanes[i] = crc_fold(lanes[i], k, vld1q_u8(p + 16 * i));
#pragma GCC unroll 4
    for (int i = 0; i < HALF; i++) lanes[i] = crc_fold(lanes[i], vld1q_u64(kind->fold_lines[1]), lanes[HALF + i]);
    uint8x16_t last = lanes[HALF - 1];
#pragma GCC unroll 4
    for (int i = 0; i < HALF - 1; i++) last = crc_fold(lanes[i], vld1q_u64(kind->to_last_lane[i]), last);
    uint8_t bytes[16];
    vst1q_u8(bytes, last);
    return crc_short(kind, crc_short(kind, 0, bytes, 16), p, n);
}

static inline uint32_t crc_advance(const crc_kind *kind, int level, uint32_t state, const uint8_t *p, size_t n) {
    if (level == CRC_TABLES) return crc_by_tables(kind, state, p, n);
    return level == CRC_WIDE && n >= 256 ? crc_folded(kind, state, p, n) : crc_short(kind, state, p, n);
}
