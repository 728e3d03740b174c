/* Walks the protobuf of a tf.Example. All of it is inlined, so that its spans stay in registers: copying them through
 * memory cost more than a small record's checksum. */
#ifndef DLIO_TF_EXAMPLE_H
#define DLIO_TF_EXAMPLE_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINED static inline __attribute__((always_inline))

typedef struct {
    const uint8_t *start, *end;
} span;

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_LENGTH = 2, WIRE_32_BITS = 5 };

INLINED int get_varint(span *rest, uint64_t *value) {
    *value = 0;
    for (int shift = 0; rest->start < rest->end && shift < 64; shift += 7) {
        uint8_t byte = *rest->start++;
        *value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return 1;
    }
    return 0;
}

/* Return the next field's number and point `value` at its bytes. Return 0 at the end, and -1 for invalid protobuf. */
INLINED int next_field(span *message, span *value) {
    uint64_t tag, number, length = 0;
    if (message->start == message->end) return 0;
    if (!get_varint(message, &tag) || tag < 8 || tag >> 32) return -1;
    int wire = tag & 7;
    if (wire == WIRE_LENGTH && !get_varint(message, &length)) return -1;
    value->start = message->start;
    if (wire == WIRE_VARINT) {
        if (!get_varint(message, &number)) return -1;
    } else if (wire == WIRE_64_BITS || wire == WIRE_32_BITS) {
        length = wire == WIRE_64_BITS ? 8 : 4;
    } else if (wire != WIRE_LENGTH) {
        return -1;
    }
    if (length > (uint64_t)(message->end - message->start)) return -1;
    message->start += length;
    value->end = message->start;
    return tag >> 3;
}

/* Split one entry of the feature map. Return the kind of its list, 0 if it has none, or -1 if it is invalid. */
INLINED int split_entry(span entry, span *name, span *values) {
    span field, feature = {NULL, NULL};
    int number;
    *name = feature;
    while ((number = next_field(&entry, &field)) > 0) {
        if (number == 1) *name = field;
        if (number == 2) feature = field;
    }
    return number ? number : next_field(&feature, values);
}

/* Return the kind of the feature `key`, 0 if there is none, or -1 if the example is invalid. As in protobuf, the last
 * feature of a name wins. */
INLINED int find_feature(span example, span key, span *found) {
    span features, entry, name, values = {NULL, NULL};
    int outer, inner, result = 0;
    ptrdiff_t length = key.end - key.start;
    while ((outer = next_field(&example, &features)) > 0) {
        while (outer == 1 && (inner = next_field(&features, &entry))) {
            int kind = inner == 1 ? split_entry(entry, &name, &values) : inner < 0 ? -1 : 0;
            if (kind < 0) return -1;
            if (kind && name.end - name.start == length && !memcmp(name.start, key.start, length)) {
                result = kind;
                *found = values;
            }
        }
    }
    return outer ? outer : result;
}

#endif
