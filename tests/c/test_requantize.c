// Random bytes make every awkward block: huge, tiny and negative scales, and NaN.

#include <string.h>

#include "check.h"

enum { COUNT = 512, ROUNDS = 40, MOST_BYTES = 2 * COUNT };

static const struct {
    int32_t type;
    size_t bytes;
} TYPES[] = {{PYKLS_Q4_0, 288}, {PYKLS_Q4_1, 320}, {PYKLS_Q5_0, 352},  {PYKLS_Q5_1, 384},
             {PYKLS_Q8_0, 544}, {PYKLS_Q2_K, 168}, {PYKLS_Q3_K, 220},  {PYKLS_Q4_K, 288},
             {PYKLS_Q5_K, 352}, {PYKLS_Q6_K, 420}, {PYKLS_IQ4_NL, 288}};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

static uint8_t *random_bytes(size_t count, uint64_t *state) {
    uint8_t *bytes = malloc(count);
    CHECK(bytes);
    for (size_t i = 0; i < count; i++) {
        bytes[i] = (uint8_t)next_random(state);
    }
    return bytes;
}

uint64_t requantize_digest(void) {
    uint64_t state = 1, digest = 0;
    float importance[64];
    for (int i = 0; i < 64; i++) {
        importance[i] = 1.0f / (float)(1 + i * i);
    }
    int encoded = 0;
    for (int round = 0; round < ROUNDS * TYPE_COUNT; round++) {
        const int from = round % TYPE_COUNT, to = (int)(next_random(&state) % TYPE_COUNT);
        // Of exactly their size, so that the sanitizer sees any overrun.
        uint8_t *current = random_bytes(TYPES[from].bytes, &state);
        uint8_t *output = random_bytes(TYPES[to].bytes, &state);
        const pykls_requantize_job job = {.count = COUNT,
                                          .current = {TYPES[from].type, current},
                                          .importance = round % 2 ? importance : NULL,
                                          .row_length = 64,
                                          .first_column = 32,
                                          .type = TYPES[to].type,
                                          .output = output};
        pykls_squares squares = {0};
        const pykls_status status = pykls_requantize(&job, &squares);
        CHECK(status == PYKLS_OK || status == PYKLS_BAD_WEIGHTS);
        if (status == PYKLS_OK) {
            encoded++;
            CHECK(
                pykls_scales_are_powers_of_two((pykls_weights){job.type, output}, TYPES[to].bytes));
            for (size_t i = 0; i < TYPES[to].bytes; i++) {
                digest = digest * 1099511628211u + output[i];
            }
        }
        free(current);
        free(output);
    }
    CHECK(encoded > ROUNDS * TYPE_COUNT / 2);
    return digest;
}

void test_requantize(void) {
    uint8_t zeros[MOST_BYTES] = {0}, output[MOST_BYTES];
    pykls_squares squares = {0};
    pykls_requantize_job job = {
        .count = 32, .current = {PYKLS_Q8_0, zeros}, .type = PYKLS_Q8_0, .output = output};
    CHECK(pykls_requantize(&job, &squares) == PYKLS_OK);
    CHECK(memcmp(output, zeros, 34) == 0);
    job.type = PYKLS_Q4_K;
    CHECK(pykls_requantize(&job, &squares) == PYKLS_BAD_ARGUMENT);
    job.type = PYKLS_F16;
    CHECK(pykls_requantize(&job, &squares) == PYKLS_BAD_ARGUMENT);
}
