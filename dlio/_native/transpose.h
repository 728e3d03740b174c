/* Copies neighbouring columns into rows, 16 bytes to a store. A CPU retires only about one scattered store a cycle, so
 * this takes a third of the time of a store for each value. The compiler's vector types need only SSE2 or NEON.
 *
 * Each function takes a `count` of rows that is a multiple of four.
 */
#include <stdint.h>
#include <string.h>

typedef uint32_t four_words __attribute__((vector_size(16)));
typedef uint64_t two_words __attribute__((vector_size(16)));

static inline four_words load_words(const uint8_t* at) {
    four_words words;
    memcpy(&words, at, 16);
    return words;
}

static inline two_words low_pairs(four_words a, four_words b) {
    return (two_words)(four_words){a[0], b[0], a[1], b[1]};
}

static inline two_words high_pairs(four_words a, four_words b) {
    return (two_words)(four_words){a[2], b[2], a[3], b[3]};
}

/* Store two rows, each of a word from `left` and a word from `right`. */
static inline void store_two_rows(uint8_t* out, int64_t stride, two_words left, two_words right) {
    two_words first = {left[0], right[0]};
    two_words second = {left[1], right[1]};
    memcpy(out, &first, 16);
    memcpy(out + stride, &second, 16);
}

/* Four columns of 4 bytes */
static void transpose_four(uint8_t* out, int64_t stride, const uint8_t* const* columns, int64_t count) {
    const uint8_t *first = columns[0], *second = columns[1], *third = columns[2], *fourth = columns[3];
    for (int64_t at = 0; at < 4 * count; at += 16, out += 4 * stride) {
        four_words a = load_words(first + at);
        four_words b = load_words(second + at);
        four_words c = load_words(third + at);
        four_words d = load_words(fourth + at);
        store_two_rows(out, stride, low_pairs(a, b), low_pairs(c, d));
        store_two_rows(out + 2 * stride, stride, high_pairs(a, b), high_pairs(c, d));
    }
}

/* Two columns of 8 bytes */
static void transpose_two(uint8_t* out, int64_t stride, const uint8_t* const* columns, int64_t count) {
    const uint8_t *first = columns[0], *second = columns[1];
    for (int64_t at = 0; at < 8 * count; at += 16, out += 2 * stride)
        store_two_rows(out, stride, (two_words)load_words(first + at), (two_words)load_words(second + at));
}

/* Two columns of 4 bytes, which give only 8 bytes to a store */
static void transpose_pair(uint8_t* out, int64_t stride, const uint8_t* const* columns, int64_t count) {
    const uint8_t *first = columns[0], *second = columns[1];
    for (int64_t at = 0; at < 4 * count; at += 16, out += 4 * stride) {
        four_words a = load_words(first + at);
        four_words b = load_words(second + at);
        two_words low = low_pairs(a, b);
        two_words high = high_pairs(a, b);
        uint64_t rows[4] = {low[0], low[1], high[0], high[1]};
        memcpy(out, &rows[0], 8);
        memcpy(out + stride, &rows[1], 8);
        memcpy(out + 2 * stride, &rows[2], 8);
        memcpy(out + 3 * stride, &rows[3], 8);
    }
}
