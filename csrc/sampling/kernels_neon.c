// The kernels for 64-bit NEON. A row is two registers.

#include "kernels.h"

#ifdef PYKLS_HAS_NEON

#include <arm_neon.h>
#include <math.h>

enum { WIDTH = 4, HALVES = PYKLS_LANES / WIDTH };

static inline float32x4_t keep(float32x4_t values, uint32x4_t mask) {
    return vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(values), mask));
}

static pykls_totals gather(const float *source, size_t groups, float *logits, float *peaks) {
    float32x4_t sums[HALVES] = {vdupq_n_f32(0), vdupq_n_f32(0)};
    uint32x4_t counts = vdupq_n_u32(0), good = vdupq_n_u32(UINT32_MAX);
    for (size_t group = 0; group < groups; group++) {
        float32x4_t largest = vdupq_n_f32(-INFINITY);
        for (size_t row = group * PYKLS_GROUP; row < (group + 1) * PYKLS_GROUP;
             row += PYKLS_LANES) {
            for (size_t half = 0; half < HALVES; half++) {
                const size_t i = row + half * WIDTH;
                const float32x4_t values = vld1q_f32(source + i);
                const uint32x4_t unmasked = vcgtq_f32(values, vdupq_n_f32(PYKLS_MASKED_AT));
                vst1q_f32(logits + i, values);
                largest = vmaxq_f32(largest, values);
                sums[half] = vaddq_f32(sums[half], keep(values, unmasked));
                counts = vsubq_u32(counts, unmasked);
                good = vandq_u32(good, vcleq_f32(values, vdupq_n_f32(PYKLS_LARGEST_LOGIT)));
            }
        }
        peaks[group] = vmaxvq_f32(largest);
    }

    pykls_totals totals = {.unmasked = (int32_t)vaddvq_u32(counts), .bad = vminvq_u32(good) == 0};
    vst1q_f32(totals.sums, sums[0]);
    vst1q_f32(totals.sums + WIDTH, sums[1]);
    return totals;
}

static float peak(const float *group) {
    float32x4_t largest = vld1q_f32(group);
    for (size_t i = WIDTH; i < PYKLS_GROUP; i += WIDTH) {
        largest = vmaxq_f32(largest, vld1q_f32(group + i));
    }
    return vmaxvq_f32(largest);
}

static inline float32x4_t multiply_add(float32x4_t a, float32x4_t b, float c) {
    return vaddq_f32(vmulq_f32(a, b), vdupq_n_f32(c));
}

static inline float32x4_t power_of_two(float32x4_t x) {
    const float32x4_t rounder = vdupq_n_f32(PYKLS_EXP2_ROUNDER);
    const float32x4_t rounded = vaddq_f32(x, rounder);
    const float32x4_t r = vsubq_f32(x, vsubq_f32(rounded, rounder));
    float32x4_t series = multiply_add(vdupq_n_f32(PYKLS_EXP2_C3), r, PYKLS_EXP2_C2);
    series = multiply_add(multiply_add(series, r, PYKLS_EXP2_C1), r, 1.0f);
    const uint32x4_t exponent = vshlq_n_u32(vreinterpretq_u32_f32(rounded), PYKLS_MANTISSA_BITS);
    return vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(series), exponent));
}

static pykls_mass mass(const float *logits, size_t groups, float top) {
    const float32x4_t floor = vdupq_n_f32(PYKLS_EXP2_FLOOR);
    pykls_mass sums;
    for (size_t lane = 0; lane < PYKLS_LANES; lane += WIDTH) {
        float32x4_t weights = vdupq_n_f32(0), moments = vdupq_n_f32(0);
        for (size_t i = lane; i < groups * PYKLS_GROUP; i += PYKLS_LANES) {
            const float32x4_t below = vsubq_f32(vld1q_f32(logits + i), vdupq_n_f32(top));
            const float32x4_t distance = vmaxq_f32(vmulq_n_f32(below, PYKLS_LOG2_E), floor);
            const float32x4_t weight = power_of_two(distance);
            weights = vaddq_f32(weights, weight);
            moments = vaddq_f32(moments, vmulq_f32(weight, distance));
        }
        vst1q_f32(sums.weights + lane, weights);
        vst1q_f32(sums.moments + lane, moments);
    }
    return sums;
}

static uint64_t at_least(const float *group, float bound) {
    static const uint32_t lane_bits[WIDTH] = {1, 2, 4, 8};
    uint64_t found = 0;
    for (size_t i = 0; i < PYKLS_GROUP; i += WIDTH) {
        const uint32x4_t hits = vcgeq_f32(vld1q_f32(group + i), vdupq_n_f32(bound));
        found |= (uint64_t)vaddvq_u32(vandq_u32(hits, vld1q_u32(lane_bits))) << i;
    }
    return found;
}

static float dot(const float *a, const float *b, size_t groups) {
    float partials[PYKLS_PARTIALS];
    for (size_t lane = 0; lane < PYKLS_PARTIALS; lane += WIDTH) {
        float32x4_t sum = vdupq_n_f32(0);
        for (size_t i = lane; i < groups * PYKLS_GROUP; i += PYKLS_PARTIALS) {
            sum = vaddq_f32(sum, vmulq_f32(vld1q_f32(a + i), vld1q_f32(b + i)));
        }
        vst1q_f32(partials + lane, sum);
    }
    return pykls_add_partials(partials, PYKLS_PARTIALS);
}

const pykls_kernels pykls_kernels_simd = {gather,   peak, mass,
                                          at_least, dot,  pykls_plain_integer_dot};

#endif
