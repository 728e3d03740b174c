/* Decompresses Snappy's raw format.
 *
 * pyarrow's codec takes the GIL for each page, and cannot write into a given buffer. benchmarks/test_parquet.py times
 * both on text.
 *
 * A stream is its decompressed size as a varint, and then elements. The low two bits of an element's first byte, its
 * tag, say whether it is a literal, or a copy of earlier output with an offset of one, two or four bytes.
 */
#include <stdint.h>
#include <string.h>

#define SNAPPY_LONGEST_COPY 64
#define SNAPPY_SHORT_LITERAL 60 /* The length of a longer literal follows its tag. */

static inline uint32_t snappy_little_endian(const uint8_t* at, int bytes) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; i++) value |= (uint32_t)at[i] << 8 * i;
    return value;
}

/* Return the first element of a stream, or NULL if the stream does not state `size`. */
static inline const uint8_t* snappy_elements(const uint8_t* in, const uint8_t* end, int64_t size) {
    int64_t stated = 0;
    for (int shift = 0; shift < 35 && in < end; shift += 7) {
        stated |= (int64_t)(*in & 127) << shift;
        if (*in++ < 128) return stated == size ? in : NULL;
    }
    return NULL;
}

/* Return the data of the literal whose tag is at `in`, and set its `length`. Return NULL if it passes the `end`. */
static inline const uint8_t* snappy_literal(const uint8_t* in, const uint8_t* end, int64_t* length) {
    *length = (*in++ >> 2) + 1;
    if (*length > SNAPPY_SHORT_LITERAL) {
        int bytes = *length - SNAPPY_SHORT_LITERAL;
        if (bytes > end - in) return NULL;
        *length = (int64_t)snappy_little_endian(in, bytes) + 1;
        in += bytes;
    }
    return *length <= end - in ? in : NULL;
}

/* Return where a stream holds all of its `size` bytes as one literal, or NULL if it does not. */
static const uint8_t* snappy_as_stored(const uint8_t* in, int64_t in_bytes, int64_t size) {
    const uint8_t* end = in + in_bytes;
    int64_t length;
    in = snappy_elements(in, end, size);
    if (!in || in == end || *in & 3) return NULL;
    in = snappy_literal(in, end, &length);
    return in && length == size && in + length == end ? in : NULL;
}

/* The source may overlap the bytes that are written, so all of it is loaded first. */
static inline void snappy_move_32(uint8_t* out, const uint8_t* from) {
    uint8_t low[16], high[16];
    memcpy(low, from, 16);
    memcpy(high, from + 16, 16);
    memcpy(out, low, 16);
    memcpy(out + 16, high, 16);
}

/* For each tag: the element's length in the low byte, and the high bits of its offset above that. */
#define SNAPPY_TAG(t) (((t) & 3) == 1 ? 4 + ((t) >> 2 & 7) + ((t) >> 5 << 8) : ((t) >> 2) + 1)
#define SNAPPY_TAGS_4(t) SNAPPY_TAG(t), SNAPPY_TAG(t + 1), SNAPPY_TAG(t + 2), SNAPPY_TAG(t + 3)
#define SNAPPY_TAGS_16(t) SNAPPY_TAGS_4(t), SNAPPY_TAGS_4(t + 4), SNAPPY_TAGS_4(t + 8), SNAPPY_TAGS_4(t + 12)
#define SNAPPY_TAGS_64(t) SNAPPY_TAGS_16(t), SNAPPY_TAGS_16(t + 16), SNAPPY_TAGS_16(t + 32), SNAPPY_TAGS_16(t + 48)
static const uint16_t snappy_tags[256] = {
    SNAPPY_TAGS_64(0), SNAPPY_TAGS_64(64), SNAPPY_TAGS_64(128), SNAPPY_TAGS_64(192)};

/* Decode the usual elements, as long as both buffers have room to move more bytes than an element has.
 *
 * Literals and copies follow each other at random, so masks choose between them: a branch would be mispredicted.
 */
static inline void snappy_usual_elements(
    const uint8_t** in_at, const uint8_t* end, const uint8_t* start, uint8_t** out_at, const uint8_t* out_end
) {
    const uint8_t* in = *in_at;
    uint8_t* out = *out_at;
    while (end - in > SNAPPY_LONGEST_COPY && out_end - out >= SNAPPY_LONGEST_COPY) {
        size_t tag = *in;
        size_t kind = tag & 3;
        size_t length = snappy_tags[tag] & 255;
        size_t if_literal = -(size_t)(kind == 0);
        size_t low_bits = (in[1] | in[2] << 8) & (0x0000FFFF00FF0000ULL >> 16 * kind) & 0xFFFF;
        size_t offset = (snappy_tags[tag] & 0x700) | low_bits;
        /* The offset is 0 here for a literal, and for a copy whose offset has four bytes. */
        if (__builtin_expect(length > (offset | (if_literal & SNAPPY_SHORT_LITERAL)), 0)) break;
        if (__builtin_expect(offset > (size_t)(out - start), 0)) break;
        uintptr_t from = ((uintptr_t)(in + 1) & if_literal) | ((uintptr_t)(out - offset) & ~if_literal);
        snappy_move_32(out, (const uint8_t*)from);
        if (__builtin_expect(length > 32, 0)) snappy_move_32(out + 32, (const uint8_t*)from + 32);
        out += length;
        in += 1 + kind + (((tag >> 2) + 1) & if_literal);
    }
    *in_at = in;
    *out_at = out;
}

/* Decompress a stream into exactly `size` bytes. Return whether it is sound. */
static int snappy_expand(const uint8_t* in, int64_t in_bytes, uint8_t* start, int64_t size) {
    const uint8_t* end = in + in_bytes;
    uint8_t* out = start;
    uint8_t* out_end = start + size;
    in = snappy_elements(in, end, size);
    if (!in) return 0;
    for (;;) {
        snappy_usual_elements(&in, end, start, &out, out_end);
        if (in == end) return out == out_end;
        int tag = *in;
        int64_t length = snappy_tags[tag] & 255;
        if (!(tag & 3)) {
            in = snappy_literal(in, end, &length);
            if (!in || length > out_end - out) return 0;
            memcpy(out, in, length);
            in += length;
            out += length;
            continue;
        }
        int bytes = (tag & 3) == 3 ? 4 : tag & 3;
        if (bytes >= end - in) return 0;
        int64_t offset = (snappy_tags[tag] & 0x700) | snappy_little_endian(in + 1, bytes);
        if (!offset || offset > out - start || length > out_end - out) return 0;
        in += 1 + bytes;
        const uint8_t* from = out - offset;
        uint8_t* stop = out + length;
        if (out_end - stop >= 32) {
            /* A copy that overlaps its source repeats a pattern, and each move doubles what there is of it. */
            for (; out < stop && out - from < 32; out += out - from) snappy_move_32(out, from);
            for (; out < stop; out += 32, from += 32) snappy_move_32(out, from);
        } else {
            while (out < stop) *out++ = *from++;
        }
        out = stop;
    }
}
