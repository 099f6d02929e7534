// Vectors of two rows, with AVX-512 F, DQ, BW and VNNI. vectors_avx2.h explains the names.

#ifndef PYKLS_VECTORS_AVX512_H
#define PYKLS_VECTORS_AVX512_H

#include <immintrin.h>

#include "../quant/fp16.h"
#include "simd.h"

enum { VECTOR_ROWS = 2 };

typedef __m512i i16v;
typedef PYKLS_I32_LANES(__m512i) i32v;
typedef __m512 f32v;

#define LOAD_128(at) _mm_loadu_si128((const __m128i *)(at))
#define LOAD_256(at) _mm256_loadu_si256((const __m256i *)(at))
#define PAIR_128(a, b) _mm256_inserti128_si256(_mm256_castsi128_si256(a), b, 1)
#define NEXT_ROW(at, next) ((const uint8_t *)(at) + (next))
#define COPIES_16(at) _mm_set1_epi16((short)pykls_load_16(at))

#define i16v_load(at) _mm512_loadu_si512(at)
#define i16v_store(at, value) _mm512_storeu_si512(at, value)
#define i16v_repeat(at) _mm512_broadcast_i64x4(LOAD_256(at))
#define i16v_gather(at, next)                                                                      \
    _mm512_inserti64x4(_mm512_castsi256_si512(LOAD_256(at)), LOAD_256(NEXT_ROW(at, next)), 1)
#define i16v_gather128(at, next)                                                                   \
    _mm512_mask_broadcast_i32x4(_mm512_broadcast_i32x4(LOAD_128(at)), 0xff00,                      \
                                LOAD_128(NEXT_ROW(at, next)))
#define i16v_gather32(at, next)                                                                    \
    _mm512_mask_blend_epi32(0xff00, _mm512_set1_epi32((int)pykls_load_32(at)),                     \
                            _mm512_set1_epi32((int)pykls_load_32(NEXT_ROW(at, next))))
#define i16v_set1(value) _mm512_set1_epi16((short)(value))
#define i16v_join(first, second) _mm512_mask_blend_epi32(0xf0f0, first, second)
#define i16v_from_f32 _mm512_castps_si512
#define i16v_and _mm512_and_si512
#define i16v_or _mm512_or_si512
#define i16v_xor _mm512_xor_si512
#define i16v_add _mm512_add_epi16
#define i16v_sub _mm512_sub_epi16
#define i16v_mul _mm512_mullo_epi16
#define i16v_max _mm512_max_epi16
#define i16v_sll _mm512_slli_epi16
#define i16v_srl _mm512_srli_epi16
#define i16v_sra _mm512_srai_epi16
#define u8v_sub _mm512_sub_epi8
#define u8v_cmpeq(a, b) _mm512_movm_epi8(_mm512_cmpeq_epi8_mask(a, b))
#define u8v_shuffle _mm512_shuffle_epi8

#define AS_I16V(vector) PYKLS_AS(i16v, vector)
#define i32v_from_i16(value) PYKLS_AS(i32v, value)
#define i32v_load(at) i32v_from_i16(i16v_load(at))
#define i32v_store(at, value) i16v_store(at, AS_I16V(value))
#define i32v_add(a, b) i32v_from_i16(_mm512_add_epi32(AS_I16V(a), AS_I16V(b)))
#define i32v_sub(a, b) i32v_from_i16(_mm512_sub_epi32(AS_I16V(a), AS_I16V(b)))
#define i32v_trunc(value) i32v_from_i16(_mm512_cvttps_epi32(value))

typedef i32v dotv;
#define dotv_of(a, b) i32v_from_i16(_mm512_madd_epi16(a, b))
#define dotv_add(sum, a, b) i32v_from_i16(_mm512_dpwssd_epi32(AS_I16V(sum), a, b))
#define dotv_lanes(sum) (sum)
#define dotv_from_lanes(sum) (sum)

#define f32v_load _mm512_loadu_ps
#define f32v_store _mm512_storeu_ps
#define f32v_repeat(at) _mm512_castsi512_ps(i16v_repeat(at))
#define f32v_set1 _mm512_set1_ps
#define f32v_spread(at) _mm512_castsi512_ps(i16v_gather32((const uint8_t *)(at), sizeof(float)))
#define f32v_add _mm512_add_ps
#define f32v_mul _mm512_mul_ps
#define f32v_fma(sum, a, b) _mm512_fmadd_ps(a, b, sum)
#define f32v_max _mm512_max_ps
#define f32v_from_bits(value) _mm512_castsi512_ps(AS_I16V(value))
#define f32v_from_i32(value) _mm512_cvtepi32_ps(AS_I16V(value))
#define f32v_load_f16(at) _mm512_cvtph_ps(LOAD_256(at))
#define f32v_gather(at, next) _mm512_castsi512_ps(i16v_gather(at, next))
#define f32v_gather_f16(at, next)                                                                  \
    _mm512_cvtph_ps(PAIR_128(LOAD_128(at), LOAD_128(NEXT_ROW(at, next))))
#define f32v_gather_bf16(at, next)                                                                 \
    _mm512_castsi512_ps(_mm512_slli_epi32(                                                         \
        _mm512_cvtepu16_epi32(PAIR_128(LOAD_128(at), LOAD_128(NEXT_ROW(at, next)))), 16))
#define f32v_gather1_f16(at, next)                                                                 \
    _mm512_cvtph_ps(PAIR_128(COPIES_16(at), COPIES_16(NEXT_ROW(at, next))))
#define prefetch(at) _mm_prefetch((const char *)(at), _MM_HINT_T0)

// The entries of a table that 32 bytes name, each with a ninth bit if there are 512. Only this set
// has it.
#define PYKLS_HAS_LOOK_UP
PYKLS_INLINE i16v i16v_look_up(const uint16_t *table, int entries, const uint8_t *bytes,
                               uint32_t ninth_bits) {
    const i16v indices = _mm512_cvtepu8_epi16(LOAD_256(bytes));
    i16v found[8];
    PYKLS_UNROLLED(i, entries / 64) {
        found[i] = _mm512_permutex2var_epi16(i16v_load(table + 64 * i), indices,
                                             i16v_load(table + 64 * i + 32));
    }
    PYKLS_UNROLLED(level, 3) {
        const __mmask32 is_upper =
            level < 2 ? _mm512_test_epi16_mask(indices, i16v_set1(64 << level)) : ninth_bits;
        const int pairs = entries / 128 >> level;
        PYKLS_UNROLLED(i, pairs) {
            found[i] = _mm512_mask_blend_epi16(is_upper, found[2 * i], found[2 * i + 1]);
        }
    }
    return found[0];
}

PYKLS_INLINE f32v add_neighbours(f32v a, f32v b) {
    return f32v_add(_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd));
}

PYKLS_INLINE f32v f32v_hsums(const f32v *v) {
    // Place 4q + i of each has the sum of the q-th quarter of its i-th vector.
    const f32v a = add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
    const f32v b = add_neighbours(add_neighbours(v[4], v[5]), add_neighbours(v[6], v[7]));
    const __m512i first =
        _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 16, 24, 17, 25, 18, 26, 19, 27);
    const __m512i second = _mm512_add_epi32(first, _mm512_set1_epi32(4));
    return f32v_add(_mm512_permutex2var_ps(a, first, b), _mm512_permutex2var_ps(a, second, b));
}

#endif
