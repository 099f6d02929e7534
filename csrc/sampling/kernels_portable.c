// The reference kernels, in plain C.

#include <string.h>

#include "kernels.h"

static float peak(const float *group) {
    float largest = group[0];
    for (size_t i = 1; i < PYKLS_GROUP; i++) {
        largest = group[i] > largest ? group[i] : largest;
    }
    return largest;
}

static pykls_totals gather(const void *source, size_t stride, size_t groups, float *logits,
                           float *peaks) {
    const float *first = (const float *)source + (stride == PYKLS_CANDIDATE_STRIDE);
    pykls_totals totals = {0};
    for (size_t i = 0; i < groups * PYKLS_GROUP; i++) {
        const float logit = first[i * stride];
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

static float exponential(float x) {
    const float rounded = x * PYKLS_LOG2_E + PYKLS_EXP_ROUNDER;
    const float r = x - (rounded - PYKLS_EXP_ROUNDER) * PYKLS_LN_2;
    float series = PYKLS_EXP_C5 * r + PYKLS_EXP_C4;
    series = series * r + PYKLS_EXP_C3;
    series = series * r + PYKLS_EXP_C2;
    series = series * r + 1.0f;
    series = series * r + 1.0f;

    uint32_t bits, exponent;
    memcpy(&bits, &series, sizeof bits);
    memcpy(&exponent, &rounded, sizeof exponent);
    bits += exponent << PYKLS_MANTISSA_BITS;
    memcpy(&series, &bits, sizeof series);
    return series;
}

static pykls_mass mass(const float *logits, size_t groups, float top) {
    pykls_mass sums = {{0}, {0}};
    for (size_t i = 0; i < groups * PYKLS_GROUP; i++) {
        const float distance = logits[i] - top;
        if (distance > PYKLS_EXP_FLOOR) {
            const float weight = exponential(distance);
            sums.weights[i % PYKLS_LANES] += weight;
            sums.moments[i % PYKLS_LANES] += weight * distance;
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

const pykls_kernels pykls_kernels_portable = {"portable", gather, peak, mass, at_least};
