// Vectors of 256 bits on x86-64. vectors_neon.h has the same names.

#ifndef PYKLS_VECTORS_AVX2_H
#define PYKLS_VECTORS_AVX2_H

typedef __m256i words; // sixteen of 16 bits, or 32 bytes
typedef __m256i ints;
typedef __m256 floats;

#define words_load(at) _mm256_loadu_si256((const __m256i *)(at))
#define words_store(at, value) _mm256_storeu_si256((__m256i *)(at), value)
#define words_twice(at) _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(at)))
#define words_of(value) _mm256_set1_epi16((short)(value))
#define words_of_32(value) _mm256_set1_epi32((int)(value))
#define words_of_64(value) _mm256_set1_epi64x((long long)(value))
#define words_join(first, second) _mm256_blend_epi32(first, second, 0xf0) // a half of each
#define words_and _mm256_and_si256
#define words_or _mm256_or_si256
#define words_subtract _mm256_sub_epi16
#define words_multiply _mm256_mullo_epi16
#define words_larger _mm256_max_epi16
#define words_left _mm256_slli_epi16
#define words_right _mm256_srli_epi16
#define words_right_signed _mm256_srai_epi16
#define bytes_equal _mm256_cmpeq_epi8
#define bytes_look_up _mm256_shuffle_epi8 // within each half

#define ints_zero _mm256_setzero_si256
#define ints_add _mm256_add_epi32
#define ints_of_pairs _mm256_madd_epi16 // the sums of neighbouring products
#define ints_truncated _mm256_cvttps_epi32

#define floats_load _mm256_loadu_ps
#define floats_store _mm256_storeu_ps
#define floats_of _mm256_set1_ps
#define floats_add _mm256_add_ps
#define floats_multiply _mm256_mul_ps
#define floats_of_ints _mm256_cvtepi32_ps
#define floats_of_half(at) _mm256_cvtph_ps(_mm_set1_epi16((short)pykls_load_16(at)))
#define floats_of_halves(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define floats_of_bytes(eight)                                                                     \
    floats_of_ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)(eight))))
#define floats_of_bfloats(at)                                                                      \
    _mm256_castsi256_ps(                                                                           \
        _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(at))), 16))
#define fetch_early(at) _mm_prefetch((const char *)(at), _MM_HINT_T0)

// Lane i is add_lanes of the i-th.
PYKLS_INLINE floats floats_of_sums(const floats *eight) {
    const floats a =
        _mm256_hadd_ps(_mm256_hadd_ps(eight[0], eight[1]), _mm256_hadd_ps(eight[2], eight[3]));
    const floats b =
        _mm256_hadd_ps(_mm256_hadd_ps(eight[4], eight[5]), _mm256_hadd_ps(eight[6], eight[7]));
    return floats_add(_mm256_blend_ps(a, b, 0xf0), _mm256_permute2f128_ps(a, b, 0x21));
}

#endif
