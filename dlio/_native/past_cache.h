/* Copies with non-temporal stores, which bypass the cache.
 *
 * An ordinary store first reads the cache line that it replaces, which is a third of the memory traffic of a copy.
 * Another thread may read the copies after finish_copies.
 */
#ifndef DLIO_PAST_CACHE_H
#define DLIO_PAST_CACHE_H

#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <emmintrin.h>

static inline void copy_32_past_cache(uint8_t *target, const uint8_t *source) {
    _mm_stream_si128((__m128i *)target, _mm_loadu_si128((const __m128i *)source));
    _mm_stream_si128((__m128i *)target + 1, _mm_loadu_si128((const __m128i *)source + 1));
}

static inline void finish_copies(void) { _mm_sfence(); }
#elif defined(__aarch64__)
#include <arm_neon.h>

static inline void copy_32_past_cache(uint8_t *target, const uint8_t *source) {
    __asm__("stnp %q1, %q2, %0" : "=Q"(*(uint8_t(*)[32])target) : "w"(vld1q_u8(source)), "w"(vld1q_u8(source + 16)));
}

static inline void finish_copies(void) {} /* here the barriers of any lock order these stores too */
#else
static inline void copy_32_past_cache(uint8_t *target, const uint8_t *source) { memcpy(target, source, 32); }

static inline void finish_copies(void) {}
#endif

static void copy_past_cache(uint8_t *target, const uint8_t *source, size_t length) {
    size_t done = -(uintptr_t)target & 63;
    memcpy(target, source, done = done < length ? done : length);
    for (; done + 64 <= length; done += 64) {
        copy_32_past_cache(target + done, source + done);
        copy_32_past_cache(target + done + 32, source + done + 32);
    }
    memcpy(target + done, source + done, length - done);
}
#endif
