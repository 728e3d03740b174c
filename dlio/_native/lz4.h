/* Decompresses a block of LZ4. pyarrow's codec takes the GIL, and does not say how many bytes a block gave.
 *
 * A block is sequences of a token, literals, an offset of two bytes and a copy of earlier output. The token's halves
 * are the two lengths, and a half of 15 goes on in further bytes. The last sequence ends after its literals.
 */
#include <stdint.h>
#include <string.h>

enum { LZ4_SHORTEST_COPY = 4, LZ4_GOES_ON = 15, LZ4_MOVE = 16 };

/* Return a length that began with a token's `half`, or -1 if the block ends within it. */
static inline int64_t lz4_length(const uint8_t** in, const uint8_t* end, int half) {
    int64_t length = half;
    for (int goes_on = half == LZ4_GOES_ON; goes_on; goes_on = *(*in)++ == 255) {
        if (*in == end) return -1;
        length += **in;
    }
    return length;
}

/* The source may overlap the bytes that are written, so all of it is loaded first. */
static inline void lz4_move(uint8_t* out, const uint8_t* from) {
    uint8_t bytes[LZ4_MOVE];
    memcpy(bytes, from, LZ4_MOVE);
    memcpy(out, bytes, LZ4_MOVE);
}

/* Decompress a block into exactly `size` bytes. Return whether it is sound. */
static int lz4_expand(const uint8_t* in, int64_t in_bytes, uint8_t* start, int64_t size) {
    const uint8_t* end = in + in_bytes;
    uint8_t* out = start;
    uint8_t* out_end = start + size;
    while (in < end) {
        int token = *in++;
        int64_t length = token >> 4;
        if (length < LZ4_GOES_ON && end - in >= LZ4_MOVE && out_end - out >= LZ4_MOVE) {
            lz4_move(out, in);
        } else {
            length = lz4_length(&in, end, length);
            if (length < 0 || length > end - in || length > out_end - out) return 0;
            memcpy(out, in, length);
        }
        in += length;
        out += length;
        if (end - in < 2) return in == end && out == out_end;
        int64_t offset = in[0] | in[1] << 8;
        in += 2;
        length = lz4_length(&in, end, token & 15);
        if (length < 0 || length + LZ4_SHORTEST_COPY > out_end - out || !offset || offset > out - start) return 0;
        const uint8_t* from = out - offset;
        uint8_t* stop = out + length + LZ4_SHORTEST_COPY;
        if (out_end - stop >= LZ4_MOVE) {
            /* A copy that overlaps its source repeats a pattern, and each move doubles what there is of it. */
            for (; out < stop && out - from < LZ4_MOVE; out += out - from) lz4_move(out, from);
            for (; out < stop; out += LZ4_MOVE, from += LZ4_MOVE) lz4_move(out, from);
        } else {
            while (out < stop) *out++ = *from++;
        }
        out = stop;
    }
    return 0;
}
