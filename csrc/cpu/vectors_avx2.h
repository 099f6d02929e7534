// Vectors of 256 bits on x86-64. vectors_neon.h has the same names.
// Include this where the compiler's target has AVX2 and F16C.

#ifndef PYKLS_VECTORS_AVX2_H
#define PYKLS_VECTORS_AVX2_H

#include <immintrin.h>

#include "../quant/fp16.h"
#include "simd.h"

typedef __m256i i16x16; // or 32 bytes, for the u8x32 operations
typedef __m256i i32x8;
typedef __m256 f32x8;

#define i16x16_load(at) _mm256_loadu_si256((const __m256i *)(at))
#define i16x16_store(at, value) _mm256_storeu_si256((__m256i *)(at), value)
#define i16x16_broadcast128(at) _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(at)))
#define i16x16_set1(value) _mm256_set1_epi16((short)(value))
#define i16x16_set1_32(value) _mm256_set1_epi32((int)(value))
#define i16x16_set1_64(value) _mm256_set1_epi64x((long long)(value))
#define i16x16_join(first, second) _mm256_blend_epi32(first, second, 0xf0) // a half of each
#define i16x16_and _mm256_and_si256
#define i16x16_or _mm256_or_si256
#define i16x16_sub _mm256_sub_epi16
#define i16x16_mul _mm256_mullo_epi16
#define i16x16_max _mm256_max_epi16
#define i16x16_sll _mm256_slli_epi16
#define i16x16_srl _mm256_srli_epi16
#define i16x16_sra _mm256_srai_epi16
#define u8x32_cmpeq _mm256_cmpeq_epi8
#define u8x32_shuffle _mm256_shuffle_epi8 // within each half

#define i32x8_zero _mm256_setzero_si256
#define i32x8_add _mm256_add_epi32
#define i32x8_madd _mm256_madd_epi16 // the sums of neighbouring products
#define i32x8_trunc _mm256_cvttps_epi32

#define f32x8_load _mm256_loadu_ps
#define f32x8_store _mm256_storeu_ps
#define f32x8_set1 _mm256_set1_ps
#define f32x8_add _mm256_add_ps
#define f32x8_mul _mm256_mul_ps
#define f32x8_from_i32 _mm256_cvtepi32_ps
#define f32x8_set1_f16(at) _mm256_cvtph_ps(_mm_set1_epi16((short)pykls_load_16(at)))
#define f32x8_load_f16(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define f32x8_from_u8(eight)                                                                       \
    f32x8_from_i32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)(eight))))
#define f32x8_load_bf16(at)                                                                        \
    _mm256_castsi256_ps(                                                                           \
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(at))), 16))
#define prefetch(at) _mm_prefetch((const char *)(at), _MM_HINT_T0)

// Lane i is the i-th's lanes, added as ((0+1)+(2+3))+((4+5)+(6+7)).
PYKLS_INLINE f32x8 f32x8_hsums(const f32x8 *eight) {
    const f32x8 a =
        _mm256_hadd_ps(_mm256_hadd_ps(eight[0], eight[1]), _mm256_hadd_ps(eight[2], eight[3]));
    const f32x8 b =
        _mm256_hadd_ps(_mm256_hadd_ps(eight[4], eight[5]), _mm256_hadd_ps(eight[6], eight[7]));
    return f32x8_add(_mm256_blend_ps(a, b, 0xf0), _mm256_permute2f128_ps(a, b, 0x21));
}

#endif
