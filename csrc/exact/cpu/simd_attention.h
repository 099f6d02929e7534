// attend_plainly, over a list of the visible cells.

#ifndef PYKLS_SIMD_ATTENTION_H
#define PYKLS_SIMD_ATTENTION_H

#include "simd_products.h"

static inline int32_t largest_value(const attention_item *item, const int32_t *cells,
                                    int64_t count) {
    words largest = words_of(0);
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *value = item->values + cells[i] * item->value_stride;
        words own = words_of(0);
        for (int64_t at = 0; at < item->value_length; at += 16) {
            own = words_larger(own, words_and(words_load(value + 2 * at), words_of(0x7fff)));
        }
        largest = words_larger(largest, own);
    }
    int16_t each[16];
    int32_t result = 0;
    words_store(each, largest);
    for (int i = 0; i < 16; i++) {
        result = larger(result, each[i]);
    }
    return result;
}

// For `vectors` times eight elements of the output, from `at` on.
PYKLS_INLINE void sum_values(const attention_item *item, const int32_t *cells, const float *weights,
                             int64_t count, float unit, int64_t at, int vectors) {
    ints sums[PYKLS_WIDTH];
    PYKLS_UNROLLED(part, vectors) {
        sums[part] = ints_zero();
    }
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *value = item->values + cells[i] * item->value_stride + 2 * at;
        const floats weight = floats_of(weights[i]);
        PYKLS_UNROLLED(part, vectors) {
            const floats terms = floats_multiply(weight, floats_of_halves(value + 16 * part));
            sums[part] = ints_add(sums[part], ints_truncated(terms));
        }
    }
    PYKLS_UNROLLED(part, vectors) {
        const floats scaled = floats_multiply(floats_of_ints(sums[part]), floats_of(unit));
        floats_store(item->out + at + part * PYKLS_WIDTH, scaled);
    }
}

static void attend(const pykls_step *step, int64_t index, float *scores) {
    const attention_item item = attention_item_of(step, index);
    int32_t *cells = (int32_t *)(scores + item.cells + PYKLS_WIDTH);
    int64_t count = 0;
    for (int64_t cell = 0; cell < item.cells; cell++) {
        cells[count] = (int32_t)row_of(&item, cell);
        count += item.mask[cell] != HIDDEN;
    }
    for (int64_t i = 0; i < count; i += PYKLS_WIDTH) {
        const uint8_t *keys[PYKLS_WIDTH];
        PYKLS_UNROLLED(lane, PYKLS_WIDTH) {
            keys[lane] = item.keys + cells[at_most(i + lane, count - 1)] * item.key_stride;
        }
        floats_store(scores + i, float_dots(PYKLS_F16, keys, item.query, item.key_length));
    }
    const float unit =
        weigh_scores(scores, NULL, count, step->factor, largest_value(&item, cells, count));
    count = unit > 0 ? count : 0;
    int64_t at = 0;
    for (; at + 64 <= item.value_length; at += 64) {
        sum_values(&item, cells, scores, count, unit, at, 8);
    }
    for (; at < item.value_length; at += 16) {
        sum_values(&item, cells, scores, count, unit, at, 2);
    }
}

#endif
