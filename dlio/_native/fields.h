/* Parses a run of numbers between commas with vector instructions, for csvtext.pyx.
 *
 * Parsed one by one, no field can begin before the last has been read to its end. Here the commas are found first, and
 * several fields are converted at once. The instructions are picked at run time. Without any, no field is taken, and
 * the caller parses each.
 */
#ifndef DLIO_FIELDS_H
#define DLIO_FIELDS_H

#include <math.h>
#include <stddef.h>

#include "numbers.h"

enum { FIELDS_ONE_BY_ONE, FIELDS_BY_FOUR, FIELDS_BY_EIGHT };

/* Parses one field of any form, and returns whether it has a value. */
typedef int (*fields_fallback)(const uint8_t *start, const uint8_t *end, double *out);

#if defined(__x86_64__) || defined(__aarch64__)
#include "fields_short.h"
#endif
#ifdef __x86_64__
#include "cpu.h"
#include "fields_avx512.h"
#endif

/* Fill the tables, after number_prepare. Return the best level of this CPU. */
static int fields_prepare(void) {
#if defined(__x86_64__)
    const cpu_features cpu = cpu_detect();
    fields_prepare_shapes();
    fields_prepare_powers();
    return cpu.avx512 ? FIELDS_BY_EIGHT : cpu.avx2 ? FIELDS_BY_FOUR : FIELDS_ONE_BY_ONE;
#elif defined(__aarch64__)
    fields_prepare_shapes();
    return FIELDS_BY_FOUR;
#else
    return FIELDS_ONE_BY_ONE;
#endif
}

/* Parse up to `most` fields of a row that ends at `end`, an empty one as NaN. It may stop before any field. Move the
 * cursor past those that it took and the byte after them, and return their count. It may look as far as `readable`. */
static inline ptrdiff_t fields_parse(
    int level, const uint8_t **cursor, const uint8_t *end, const uint8_t *readable, double *out, ptrdiff_t most,
    fields_fallback fallback
) {
#ifdef __x86_64__
    if (level == FIELDS_BY_EIGHT) return fields_parse_by_eight(cursor, end, readable, out, most, fallback);
#endif
#if defined(__x86_64__) || defined(__aarch64__)
    if (level == FIELDS_BY_FOUR) return fields_parse_short(cursor, end, readable, out, most);
#endif
    return 0;
}
#endif
