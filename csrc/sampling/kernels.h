// The inner loops of the vocabulary scan, once for each instruction set.
//
// A kernel works on groups of 64 logits as 8 rows of 8 lanes. Sums run down each lane in row
// order, with no fused multiply-add, so every kernel gives the same bits.

#ifndef PYKLS_KERNELS_H
#define PYKLS_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../cpu/isa.h"

enum { PYKLS_LANES = 8, PYKLS_GROUP = 64 };

// Callers mask tokens with -inf, -1e9 or the like. Such a logit is no measurement.
#define PYKLS_MASKED_AT (-1e4f)
#define PYKLS_LARGEST_LOGIT 1e30f

// 2^x = 2^n 2^r, where n = round(x). A minimax cubic gives 2^r to 1 part in 10,000, which is ample
// for an entropy. Adding the rounder leaves n in the low bits of the sum. No token weighs less than
// the floor, at which even the largest vocabulary weighs nothing.
#define PYKLS_EXP2_FLOOR (-60.0f)
#define PYKLS_EXP2_ROUNDER 12582912.0f
#define PYKLS_EXP2_C1 0.69328297f
#define PYKLS_EXP2_C2 0.24221137f
#define PYKLS_EXP2_C3 0.05500896f
#define PYKLS_LOG2_E 1.44269504f
enum { PYKLS_MANTISSA_BITS = 23 };

typedef struct {
    float sums[PYKLS_LANES]; // of the logits that are not masked
    int32_t unmasked;
    bool bad; // some logit is NaN or too large
} pykls_totals;

typedef struct {
    float weights[PYKLS_LANES]; // sums of 2^d, where d = (logit - peak) log2(e)
    float moments[PYKLS_LANES]; // sums of d 2^d
} pykls_mass;

typedef struct {
    // Copies whole groups, and notes the largest of each.
    pykls_totals (*gather)(const float *source, size_t groups, float *logits, float *peaks);
    float (*peak)(const float *group);
    pykls_mass (*mass)(const float *logits, size_t groups, float peak);
    // Bit i tells whether group[i] >= bound.
    uint64_t (*at_least)(const float *group, float bound);
    // Four rows are summed apart, so that no addition waits for the last; see pykls_add_partials.
    float (*dot)(const float *a, const float *b, size_t groups);
    // The caller sees to it that the sum fits.
    int32_t (*integer_dot)(const int8_t *weights, const int16_t *codes, size_t count);
} pykls_kernels;

enum { PYKLS_PARTIALS = 4 * PYKLS_LANES };

// Adds the second half to the first, until one is left.
static inline float pykls_add_partials(float *partials, size_t count) {
    for (size_t half = count / 2; half > 0; half /= 2) {
        for (size_t i = 0; i < half; i++) {
            partials[i] += partials[i + half];
        }
    }
    return partials[0];
}

static inline int32_t pykls_plain_integer_dot(const int8_t *weights, const int16_t *codes,
                                              size_t count) {
    int32_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        sum += weights[i] * codes[i];
    }
    return sum;
}

// A build has the SIMD kernels of its own architecture, if any.
extern const pykls_kernels pykls_kernels_portable, pykls_kernels_simd;

static inline const pykls_kernels *pykls_kernels_current(void) {
#if defined(PYKLS_HAS_AVX2) || defined(PYKLS_HAS_NEON)
    if (pykls_isa_current() != PYKLS_ISA_PORTABLE) {
        return &pykls_kernels_simd;
    }
#endif
    return &pykls_kernels_portable;
}

#endif
