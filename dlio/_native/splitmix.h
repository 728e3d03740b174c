/* The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit. */
#pragma once

#include <stdint.h>

/* This changes a number in place, or a vector of them. */
#define SPLITMIX(x)                            \
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ULL; \
    x = (x ^ x >> 27) * 0x94D049BB133111EBULL; \
    x ^= x >> 31

static inline uint64_t splitmix(uint64_t x) {
    SPLITMIX(x);
    return x;
}
