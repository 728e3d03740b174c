/* The inner loops of Parquet's dictionary encoding, unrolled for each width so that every shift is a constant. */
#pragma once
#include <stdint.h>
#include <string.h>

#define FOR_CONSTANTS static inline __attribute__((always_inline))

FOR_CONSTANTS void unpack_eights_of(const uint8_t* packed, uint32_t* out, int64_t eights, int bits) {
    for (; eights; eights--, packed += bits, out += 8) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            uint64_t word;
            memcpy(&word, packed + i * bits / 8, 8);
            out[i] = word >> i * bits % 8 & ((1ULL << bits) - 1);
        }
    }
}

#define UNPACK_1(n) case n: unpack_eights_of(packed, out, eights, n); break;
#define UNPACK_4(n) UNPACK_1(n) UNPACK_1(n + 1) UNPACK_1(n + 2) UNPACK_1(n + 3)
#define UNPACK_16(n) UNPACK_4(n) UNPACK_4(n + 4) UNPACK_4(n + 8) UNPACK_4(n + 12)

/* Unpack so many times eight values of 1 to 32 bits. It reads up to 8 bytes beyond them. */
static void unpack_eights(const uint8_t* packed, uint32_t* out, int64_t eights, int bits) {
    switch (bits) { UNPACK_16(1) UNPACK_16(17) }
}

FOR_CONSTANTS int look_up_of(
    const uint8_t* entries, uint32_t entry_count, const uint32_t* indices, int64_t count, uint8_t* out, int64_t width
) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; i++) {
        if (__builtin_expect(indices[i] >= entry_count, 0)) return 0;
        memcpy(out + i * width, entries + indices[i] * width, width);
    }
    return 1;
}

/* Copy the entries of a dictionary that `indices` name. Return whether it has them all. */
static int look_up(
    const uint8_t* entries, uint32_t entry_count, const uint32_t* indices, int64_t count, uint8_t* out, int64_t width
) {
    switch (width) {
    case 1: return look_up_of(entries, entry_count, indices, count, out, 1);
    case 2: return look_up_of(entries, entry_count, indices, count, out, 2);
    case 4: return look_up_of(entries, entry_count, indices, count, out, 4);
    case 8: return look_up_of(entries, entry_count, indices, count, out, 8);
    case 16: return look_up_of(entries, entry_count, indices, count, out, 16);
    default: return look_up_of(entries, entry_count, indices, count, out, width);
    }
}
