// Rounding with feedback, in buffers of exactly their size, so that the sanitizer sees any overrun.

#include <stdlib.h>

#include "check.h"

enum { ROWS = 40, BLOCK = 256 };

static const struct {
    int32_t type;
    size_t block_bytes; // for 256 weights
} TYPES[] = {{PYKLS_Q4_0, 144},   {PYKLS_Q4_1, 160},   {PYKLS_Q5_0, 176}, {PYKLS_Q5_1, 192},
             {PYKLS_IQ4_NL, 144}, {PYKLS_IQ4_XS, 136}, {PYKLS_Q2_K, 84},  {PYKLS_Q3_K, 110},
             {PYKLS_Q4_K, 144},   {PYKLS_Q5_K, 176},   {PYKLS_Q6_K, 210}};

static float *random_floats(int count, float scale, uint64_t *state) {
    float *values = malloc((size_t)count * sizeof *values);
    for (int i = 0; i < count; i++) {
        values[i] = scale * ((float)(next_random(state) % 2001) / 1000 - 1);
    }
    return values;
}

static uint64_t round_and_pack(int32_t type, size_t block_bytes, bool pow2, uint64_t *state) {
    const int length = pykls_group_length(type);
    float *weights = random_floats(ROWS * length, 1, state),
          *block = random_floats(BLOCK, 1, state);
    float *factor = random_floats(length * length, 0.05f, state);
    float d[ROWS], dmin[ROWS], steps[ROWS], offsets[ROWS];
    int8_t *levels = malloc((size_t)(ROWS * length));
    for (int i = 0; i < length; i++) {
        factor[i * length + i] = 1;
    }
    for (int row = 0; row < ROWS; row++) {
        pykls_choose_block_scales(type, pow2, block, 1, d + row, dmin + row);
    }
    pykls_round_group(
        &(pykls_group){type, pow2, ROWS, factor, d, dmin, weights, levels, steps, offsets});
    for (int i = 0; i < ROWS * length; i++) {
        CHECK(weights[i] == steps[i % ROWS] * levels[i] - offsets[i % ROWS]);
        CHECK(weights[i] > -2 && weights[i] < 2);
    }
    uint8_t *output = malloc(block_bytes);
    pykls_pack_levels(type, BLOCK, levels, steps, offsets, d, dmin, output);
    uint64_t digest = 0;
    for (size_t i = 0; i < block_bytes; i++) {
        digest = digest * 1099511628211u + output[i];
    }
    free(weights), free(block), free(factor), free(levels), free(output);
    return digest;
}

uint64_t feedback_digest(void) {
    uint64_t state = 7;
    uint64_t digest = 0;
    for (size_t i = 0; i < 2 * sizeof TYPES / sizeof *TYPES; i++) {
        digest = 31 * digest +
                 round_and_pack(TYPES[i / 2].type, TYPES[i / 2].block_bytes, i % 2, &state);
    }
    return digest;
}
