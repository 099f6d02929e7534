// Vectors on x86-64 with AVX2, F16C and FMA. The other two headers have the same names.
//
// A vector holds VECTOR_ROWS rows of 256 bits, each of which works on one row of a matrix. `load`
// fills it from consecutive bytes, `repeat` puts the same bytes in every row, and `gather` finds
// each row `next` bytes after the last. A row has two halves.

#ifndef PYKLS_VECTORS_AVX2_H
#define PYKLS_VECTORS_AVX2_H

#include <immintrin.h>

#include "../quant/fp16.h"
#include "simd.h"

enum { VECTOR_ROWS = 1 };

typedef __m256i i16v; // or bytes, for the u8v operations
typedef PYKLS_I32_LANES(__m256i) i32v;
typedef __m256 f32v;

#define i16v_load(at) _mm256_loadu_si256((const __m256i *)(at))
#define i16v_store(at, value) _mm256_storeu_si256((__m256i *)(at), value)
#define i16v_repeat i16v_load
#define i16v_gather(at, next) ((void)(next), i16v_load(at))
// These two fill each row with copies of 128 or 32 bits.
#define i16v_gather128(at, next)                                                                   \
    ((void)(next), _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(at))))
#define i16v_gather32(at, next) ((void)(next), _mm256_set1_epi32((int)pykls_load_32(at)))
#define i16v_set1(value) _mm256_set1_epi16((short)(value))
#define i16v_join(first, second) _mm256_blend_epi32(first, second, 0xf0) // a half of each
#define i16v_from_f32 _mm256_castps_si256                                // the same bits
#define i16v_and _mm256_and_si256
#define i16v_or _mm256_or_si256
#define i16v_xor _mm256_xor_si256
#define i16v_add _mm256_add_epi16
#define i16v_sub _mm256_sub_epi16
#define i16v_mul _mm256_mullo_epi16
#define i16v_max _mm256_max_epi16
#define i16v_sll _mm256_slli_epi16
#define i16v_srl _mm256_srli_epi16
#define i16v_sra _mm256_srai_epi16
#define u8v_sub _mm256_sub_epi8
#define u8v_cmpeq _mm256_cmpeq_epi8
#define u8v_shuffle _mm256_shuffle_epi8 // within each half; an index of 128 gives 0

#define AS_I16V(vector) PYKLS_AS(i16v, vector)
#define i32v_from_i16(value) PYKLS_AS(i32v, value) // the same bits
#define i32v_load(at) i32v_from_i16(i16v_load(at))
#define i32v_store(at, value) i16v_store(at, AS_I16V(value))
#define i32v_add(a, b) i32v_from_i16(_mm256_add_epi32(AS_I16V(a), AS_I16V(b)))
#define i32v_sub(a, b) i32v_from_i16(_mm256_sub_epi32(AS_I16V(a), AS_I16V(b)))
#define i32v_trunc(value) i32v_from_i16(_mm256_cvttps_epi32(value))

// Running sums of products, in which each of a row's lanes takes two neighbours.
typedef i32v dotv;
#define dotv_of(a, b) i32v_from_i16(_mm256_madd_epi16(a, b))
#ifdef PYKLS_VECTORS_USE_VNNI
#define dotv_add(sum, a, b) i32v_from_i16(_mm256_dpwssd_avx_epi32(AS_I16V(sum), a, b))
#else
#define dotv_add(sum, a, b) i32v_add(sum, dotv_of(a, b))
#endif
#define dotv_lanes(sum) (sum)
#define dotv_from_lanes(sum) (sum)

#define f32v_load _mm256_loadu_ps
#define f32v_store _mm256_storeu_ps
#define f32v_repeat f32v_load
#define f32v_set1 _mm256_set1_ps
#define f32v_spread(at) _mm256_set1_ps(*(at)) // a float for each row
#define f32v_add _mm256_add_ps
#define f32v_mul _mm256_mul_ps
#define f32v_max _mm256_max_ps
#define f32v_from_bits(value) _mm256_castsi256_ps(AS_I16V(value))
#define f32v_from_i32(value) _mm256_cvtepi32_ps(AS_I16V(value))
#define f32v_load_f16(at) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(at)))
#define f32v_gather(at, next) ((void)(next), f32v_load((const float *)(at)))
#define f32v_gather_f16(at, next) ((void)(next), f32v_load_f16(at))
#define f32v_gather_bf16(at, next)                                                                 \
    ((void)(next), _mm256_castsi256_ps(_mm256_slli_epi32(                                          \
                       _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)(at))), 16)))
// Fills each row with copies of one half-precision number.
#define f32v_gather1_f16(at, next)                                                                 \
    ((void)(next), _mm256_cvtph_ps(_mm_set1_epi16((short)pykls_load_16(at))))
#define prefetch(at) _mm_prefetch((const char *)(at), _MM_HINT_T0)

// Only for exact products. The compiler is not told of FMA, so that it cannot fuse any other.
PYKLS_INLINE f32v f32v_fma(f32v sum, f32v a, f32v b) {
#ifdef __GNUC__
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return _mm256_fmadd_ps(a, b, sum);
#endif
}

// As vhaddps, which is slower on AMD's processors.
PYKLS_INLINE f32v add_neighbours(f32v a, f32v b) {
    return f32v_add(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd));
}

// Lane i is the sum of the i-th row in eight vectors, as ((0+1)+(2+3))+((4+5)+(6+7)).
PYKLS_INLINE f32v f32v_hsums(const f32v *v) {
    const f32v a = add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
    const f32v b = add_neighbours(add_neighbours(v[4], v[5]), add_neighbours(v[6], v[7]));
    return f32v_add(_mm256_blend_ps(a, b, 0xf0), _mm256_permute2f128_ps(a, b, 0x21));
}

#endif
