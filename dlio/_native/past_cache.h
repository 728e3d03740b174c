/* Copies with non-temporal stores, which bypass the cache. An ordinary store first reads the cache line that it
 * replaces, which is a third of the memory traffic of a copy. Call `finish_copies` before another thread reads.
 */
#include <stdint.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
static void copy_past_cache(uint8_t* target, const uint8_t* source, size_t length) {
    size_t done = -(uintptr_t)target & 63;
    memcpy(target, source, done = done < length ? done : length);
    for (; done + 64 <= length; done += 64)
        for (size_t at = done; at < done + 64; at += 16)
            _mm_stream_si128((__m128i*)(target + at), _mm_loadu_si128((const __m128i*)(source + at)));
    memcpy(target + done, source + done, length - done);
}
#define finish_copies _mm_sfence
#else
#define copy_past_cache memcpy
#define finish_copies()
#endif
