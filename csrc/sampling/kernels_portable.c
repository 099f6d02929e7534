// The reference kernels, in plain C.

#include "../quant/fp16.h"
#include "kernels.h"

static float peak(const float *group) {
    float largest = group[0];
    for (size_t i = 1; i < PYKLS_GROUP; i++) {
        largest = group[i] > largest ? group[i] : largest;
    }
    return largest;
}

static pykls_totals gather(const float *source, size_t groups, float *logits, float *peaks) {
    pykls_totals totals = {0};
    for (size_t i = 0; i < groups * PYKLS_GROUP; i++) {
        const float logit = source[i];
        const bool unmasked = logit > PYKLS_MASKED_AT;
        logits[i] = logit;
        totals.sums[i % PYKLS_LANES] += unmasked ? logit : 0.0f;
        totals.unmasked += unmasked;
        totals.bad |= !(logit <= PYKLS_LARGEST_LOGIT);
    }
    for (size_t group = 0; group < groups; group++) {
        peaks[group] = peak(logits + group * PYKLS_GROUP);
    }
    return totals;
}

static float power_of_two(float x) {
    const float rounded = x + PYKLS_EXP2_ROUNDER;
    const float r = x - (rounded - PYKLS_EXP2_ROUNDER);
    const float series = ((PYKLS_EXP2_C3 * r + PYKLS_EXP2_C2) * r + PYKLS_EXP2_C1) * r + 1.0f;
    const uint32_t exponent = pykls_fp32_to_bits(rounded) << PYKLS_MANTISSA_BITS;
    return pykls_fp32_from_bits(pykls_fp32_to_bits(series) + exponent);
}

static pykls_mass mass(const float *logits, size_t groups, float top) {
    pykls_mass sums = {{0}, {0}};
    for (size_t row = 0; row < groups * PYKLS_GROUP; row += PYKLS_LANES) {
        for (size_t lane = 0; lane < PYKLS_LANES; lane++) {
            const float unclamped = (logits[row + lane] - top) * PYKLS_LOG2_E;
            const float distance = unclamped > PYKLS_EXP2_FLOOR ? unclamped : PYKLS_EXP2_FLOOR;
            const float weight = power_of_two(distance);
            sums.weights[lane] += weight;
            sums.moments[lane] += weight * distance;
        }
    }
    return sums;
}

static uint64_t at_least(const float *group, float bound) {
    uint64_t found = 0;
    for (size_t i = 0; i < PYKLS_GROUP; i++) {
        found |= (uint64_t)(group[i] >= bound) << i;
    }
    return found;
}

static float dot(const float *a, const float *b, size_t groups) {
    float partials[PYKLS_PARTIALS] = {0};
    for (size_t start = 0; start < groups * PYKLS_GROUP; start += PYKLS_PARTIALS) {
        for (size_t i = 0; i < PYKLS_PARTIALS; i++) {
            partials[i] += a[start + i] * b[start + i];
        }
    }
    return pykls_add_partials(partials, PYKLS_PARTIALS);
}

const pykls_kernels pykls_kernels_portable = {gather,   peak, mass,
                                              at_least, dot,  pykls_plain_integer_dot};
