// The kernels for AVX2. A row is one register.

#include "kernels.h"

#ifdef PYKLS_HAS_AVX2

#include <immintrin.h>
#include <math.h>

#include "../cpu/simd.h"

PYKLS_AVX2 static inline float largest_lane(__m256 row) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(row), _mm256_extractf128_ps(row, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_max_ss(half, _mm_movehdup_ps(half)));
}

PYKLS_AVX2 static inline int32_t add_integer_lanes(__m256i row) {
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(row), _mm256_extracti128_si256(row, 1));
    half = _mm_hadd_epi32(half, half);
    return _mm_cvtsi128_si32(_mm_hadd_epi32(half, half));
}

PYKLS_AVX2 static pykls_totals gather(const float *source, size_t groups, float *logits,
                                      float *peaks) {
    __m256 sums = _mm256_setzero_ps(), bad = _mm256_setzero_ps();
    __m256i counts = _mm256_setzero_si256();
    for (size_t group = 0; group < groups; group++) {
        __m256 largest = _mm256_set1_ps(-INFINITY);
        for (size_t i = group * PYKLS_GROUP; i < (group + 1) * PYKLS_GROUP; i += PYKLS_LANES) {
            const __m256 row = _mm256_loadu_ps(source + i);
            const __m256 unmasked = _mm256_cmp_ps(row, _mm256_set1_ps(PYKLS_MASKED_AT), _CMP_GT_OQ);
            _mm256_storeu_ps(logits + i, row);
            largest = _mm256_max_ps(largest, row);
            sums = _mm256_add_ps(sums, _mm256_and_ps(row, unmasked));
            counts = _mm256_sub_epi32(counts, _mm256_castps_si256(unmasked));
            bad = _mm256_or_ps(
                bad, _mm256_cmp_ps(row, _mm256_set1_ps(PYKLS_LARGEST_LOGIT), _CMP_NLE_UQ));
        }
        peaks[group] = largest_lane(largest);
    }

    pykls_totals totals = {.unmasked = add_integer_lanes(counts),
                           .bad = _mm256_movemask_ps(bad) != 0};
    _mm256_storeu_ps(totals.sums, sums);
    return totals;
}

PYKLS_AVX2 static float peak(const float *group) {
    __m256 largest = _mm256_loadu_ps(group);
    for (size_t i = PYKLS_LANES; i < PYKLS_GROUP; i += PYKLS_LANES) {
        largest = _mm256_max_ps(largest, _mm256_loadu_ps(group + i));
    }
    return largest_lane(largest);
}

PYKLS_AVX2 static inline __m256 multiply_add(__m256 a, __m256 b, float c) {
    return _mm256_add_ps(_mm256_mul_ps(a, b), _mm256_set1_ps(c));
}

PYKLS_AVX2 static inline __m256 power_of_two(__m256 x) {
    const __m256 rounder = _mm256_set1_ps(PYKLS_EXP2_ROUNDER);
    const __m256 rounded = _mm256_add_ps(x, rounder);
    const __m256 r = _mm256_sub_ps(x, _mm256_sub_ps(rounded, rounder));
    __m256 series = multiply_add(_mm256_set1_ps(PYKLS_EXP2_C3), r, PYKLS_EXP2_C2);
    series = multiply_add(multiply_add(series, r, PYKLS_EXP2_C1), r, 1.0f);
    const __m256i exponent = _mm256_slli_epi32(_mm256_castps_si256(rounded), PYKLS_MANTISSA_BITS);
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(series), exponent));
}

PYKLS_AVX2 static pykls_mass mass(const float *logits, size_t groups, float top) {
    const __m256 floor = _mm256_set1_ps(PYKLS_EXP2_FLOOR);
    __m256 weights = _mm256_setzero_ps(), moments = _mm256_setzero_ps();
    for (size_t i = 0; i < groups * PYKLS_GROUP; i += PYKLS_LANES) {
        const __m256 below = _mm256_sub_ps(_mm256_loadu_ps(logits + i), _mm256_set1_ps(top));
        const __m256 distance =
            _mm256_max_ps(_mm256_mul_ps(below, _mm256_set1_ps(PYKLS_LOG2_E)), floor);
        const __m256 weight = power_of_two(distance);
        weights = _mm256_add_ps(weights, weight);
        moments = _mm256_add_ps(moments, _mm256_mul_ps(weight, distance));
    }
    pykls_mass sums;
    _mm256_storeu_ps(sums.weights, weights);
    _mm256_storeu_ps(sums.moments, moments);
    return sums;
}

PYKLS_AVX2 static uint64_t at_least(const float *group, float bound) {
    uint64_t found = 0;
    for (size_t i = 0; i < PYKLS_GROUP; i += PYKLS_LANES) {
        const __m256 hits =
            _mm256_cmp_ps(_mm256_loadu_ps(group + i), _mm256_set1_ps(bound), _CMP_GE_OQ);
        found |= (uint64_t)_mm256_movemask_ps(hits) << i;
    }
    return found;
}

PYKLS_AVX2 static float dot(const float *a, const float *b, size_t groups) {
    __m256 sums[4] = {0};
    for (size_t start = 0; start < groups * PYKLS_GROUP; start += PYKLS_PARTIALS) {
        for (size_t row = 0; row < 4; row++) {
            const size_t i = start + row * PYKLS_LANES;
            sums[row] = _mm256_add_ps(
                sums[row], _mm256_mul_ps(_mm256_loadu_ps(a + i), _mm256_loadu_ps(b + i)));
        }
    }
    float lanes[PYKLS_LANES];
    _mm256_storeu_ps(
        lanes, _mm256_add_ps(_mm256_add_ps(sums[0], sums[2]), _mm256_add_ps(sums[1], sums[3])));
    return pykls_add_partials(lanes, PYKLS_LANES);
}

PYKLS_AVX2 static int32_t integer_dot(const int8_t *weights, const int16_t *codes, size_t count) {
    enum { STEP = 16 };
    __m256i sums = _mm256_setzero_si256();
    size_t done = 0;
    for (; done + STEP <= count; done += STEP) {
        const __m256i wide =
            _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(weights + done)));
        sums = _mm256_add_epi32(
            sums, _mm256_madd_epi16(wide, _mm256_loadu_si256((const __m256i *)(codes + done))));
    }
    return add_integer_lanes(sums) +
           pykls_plain_integer_dot(weights + done, codes + done, count - done);
}

const pykls_kernels pykls_kernels_simd = {gather, peak, mass, at_least, dot, integer_dot};

#endif
