/* One round of the Feistel network of order.pyx, for many values. AVX-512 multiplies eight of them at once. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "splitmix.h"

static void plain_feistel_round(uint64_t *half, const uint64_t *other, size_t count, uint64_t key, uint64_t mask) {
    for (size_t i = 0; i < count; i++) half[i] = (half[i] + splitmix(key + other[i])) & mask;
}

static void (*feistel_round)(uint64_t *, const uint64_t *, size_t, uint64_t, uint64_t) = plain_feistel_round;

#ifdef __x86_64__
#include "cpu.h"

typedef uint64_t eight_values __attribute__((vector_size(64), aligned(8), may_alias));

__attribute__((target("avx512f,avx512dq")))
static void wide_feistel_round(uint64_t *half, const uint64_t *other, size_t count, uint64_t key, uint64_t mask) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        eight_values mixed = key + *(const eight_values *)(other + i);
        SPLITMIX(mixed);
        *(eight_values *)(half + i) = (*(eight_values *)(half + i) + mixed) & mask;
    }
    plain_feistel_round(half + i, other + i, count - i, key, mask);
}
#endif

static void feistel_prepare(void) {
#ifdef __x86_64__
    if (cpu_detect().avx512) feistel_round = wide_feistel_round;
#endif
}
