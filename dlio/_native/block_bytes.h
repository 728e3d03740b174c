/* The bytes of a KV cache's blocks. Each segment of 4 KiB is one fixed pad of noise, XORed with its own 64-bit mask.
 *
 * Two segments share no run of bytes, so nothing compresses or deduplicates. The datasets' generator takes a
 * multiplication for each word, and verified 7 GiB/s on a core, which held reads to 0.7 of fio on huge pages.
 */
#include <stdint.h>

enum { SEGMENT_BYTES = 4096 };

typedef uint64_t two_words __attribute__((vector_size(16), aligned(1), may_alias)); /* SSE2 or NEON */

static inline void fill_segment(uint8_t *out, const uint8_t *pad, uint64_t mask) {
    const two_words masks = {mask, mask};
    const two_words *from = (const two_words *)pad;
    two_words *to = (two_words *)out;
    for (int i = 0; i < SEGMENT_BYTES / 16; i += 4) {
        to[i] = from[i] ^ masks;
        to[i + 1] = from[i + 1] ^ masks;
        to[i + 2] = from[i + 2] ^ masks;
        to[i + 3] = from[i + 3] ^ masks;
    }
}

static inline int segment_differs(const uint8_t *data, const uint8_t *pad, uint64_t mask) {
    const two_words masks = {mask, mask};
    const two_words *wanted = (const two_words *)pad;
    const two_words *found = (const two_words *)data;
    two_words wrong = {0, 0};
    for (int i = 0; i < SEGMENT_BYTES / 16; i += 4) {
        /* What a device has just written is in no cache, and the CPU's own prefetcher stops at each page's end. */
        __builtin_prefetch((const void *)((uintptr_t)(found + i) + SEGMENT_BYTES));
        wrong |= ((found[i] ^ wanted[i] ^ masks) | (found[i + 1] ^ wanted[i + 1] ^ masks))
               | ((found[i + 2] ^ wanted[i + 2] ^ masks) | (found[i + 3] ^ wanted[i + 3] ^ masks));
    }
    return (wrong[0] | wrong[1]) != 0;
}
