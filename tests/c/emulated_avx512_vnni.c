// The AVX-512 set's own text, with plain C in place of its 512-bit intrinsics.

#include "check.h"
#include "cpu/simd.h"

#ifdef PYKLS_HAS_VNNI

#include <immintrin.h>
#include <math.h>

#include "quant/fp16.h"

typedef union {
    uint8_t u8[64];
    int16_t i16[32];
    uint16_t u16[32];
    int32_t i32[16];
    uint32_t u32[16];
    float f32[16];
} zmm;

// Inlined, they would take minutes to compile.
#define STAND_IN static __attribute__((noinline))
#define EACH(name, parameters, lanes, value)                                                       \
    STAND_IN zmm zmm_##name parameters {                                                           \
        zmm result;                                                                                \
        for (int i = 0; i < (int)(sizeof result / sizeof *result.lanes); i++) {                    \
            result.lanes[i] = value;                                                               \
        }                                                                                          \
        return result;                                                                             \
    }
#define PRODUCT(a, b, i) (uint32_t)(a.i16[i] * b.i16[i])
#define PAIR_SUM(a, b, i) (PRODUCT(a, b, 2 * i) + PRODUCT(a, b, 2 * i + 1))

EACH(copies, (const void *from, int bytes), u8, ((const uint8_t *)from)[i & (bytes - 1)])
EACH(and, (zmm a, zmm b), u32, a.u32[i] & b.u32[i])
EACH(or, (zmm a, zmm b), u32, a.u32[i] | b.u32[i])
EACH(xor, (zmm a, zmm b), u32, a.u32[i] ^ b.u32[i])
EACH(blend_epi32, (unsigned mask, zmm a, zmm b), u32, mask >> i & 1 ? b.u32[i] : a.u32[i])
EACH(sub_epi8, (zmm a, zmm b), u8, (uint8_t)(a.u8[i] - b.u8[i]))
EACH(blend_epi16, (unsigned mask, zmm a, zmm b), u16, mask >> i & 1 ? b.u16[i] : a.u16[i])
EACH(add_epi16, (zmm a, zmm b), u16, (uint16_t)(a.u16[i] + b.u16[i]))
EACH(sub_epi16, (zmm a, zmm b), u16, (uint16_t)(a.u16[i] - b.u16[i]))
EACH(mullo_epi16, (zmm a, zmm b), u16, (uint16_t)(a.i16[i] * b.i16[i]))
EACH(max_epi16, (zmm a, zmm b), i16, a.i16[i] > b.i16[i] ? a.i16[i] : b.i16[i])
EACH(slli_epi16, (zmm a, int n), u16, (uint16_t)(a.u16[i] << n))
EACH(srli_epi16, (zmm a, int n), u16, (uint16_t)(a.u16[i] >> n))
EACH(srai_epi16, (zmm a, int n), i16, (int16_t)(a.i16[i] >> n))
EACH(slli_epi32, (zmm a, int n), u32, a.u32[i] << n)
EACH(add_epi32, (zmm a, zmm b), u32, a.u32[i] + b.u32[i])
EACH(sub_epi32, (zmm a, zmm b), u32, a.u32[i] - b.u32[i])
EACH(movm_epi8, (uint64_t mask), u8, mask >> i & 1 ? 0xff : 0)
EACH(shuffle_epi8, (zmm a, zmm b), u8, b.u8[i] & 128 ? 0 : a.u8[i / 16 * 16 + b.u8[i] % 16])
EACH(madd_epi16, (zmm a, zmm b), u32, PAIR_SUM(a, b, i))
EACH(dpwssd_epi32, (zmm sum, zmm a, zmm b), u32, sum.u32[i] + PAIR_SUM(a, b, i))
EACH(cvttps_epi32, (zmm a), i32, fabsf(a.f32[i]) < 0x1p31f ? (int32_t)a.f32[i] : INT32_MIN)
EACH(cvtepi32_ps, (zmm a), f32, (float)a.i32[i])
EACH(cvtph_ps, (zmm a), f32, pykls_fp16_to_fp32(a.u16[i]))
EACH(cvtepu16_epi32, (zmm a), u32, a.u16[i])
EACH(cvtepu8_epi16, (zmm a), u16, a.u8[i])
EACH(fmadd_ps, (zmm a, zmm b, zmm c), f32, fmaf(a.f32[i], b.f32[i], c.f32[i]))
EACH(add_ps, (zmm a, zmm b), f32, a.f32[i] + b.f32[i])
EACH(max_ps, (zmm a, zmm b), f32, a.f32[i] > b.f32[i] ? a.f32[i] : b.f32[i])
EACH(mul_ps, (zmm a, zmm b), f32, a.f32[i] * b.f32[i])
EACH(shuffle_ps, (zmm a, zmm b, int choice), u32,
     (i % 4 < 2 ? &a : &b)->u32[i / 4 * 4 + (choice >> i % 4 * 2 & 3)])
EACH(permutex2var_ps, (zmm a, zmm indices, zmm b), u32,
     (indices.u32[i] & 16 ? &b : &a)->u32[indices.u32[i] % 16])

EACH(permutex2var_epi16, (zmm a, zmm indices, zmm b), u16,
     (indices.u16[i] & 32 ? &b : &a)->u16[indices.u16[i] % 32])

STAND_IN uint32_t zmm_test_epi16_mask(zmm a, zmm b) {
    uint32_t mask = 0;
    for (int i = 0; i < 32; i++) {
        mask |= (uint32_t)((a.u16[i] & b.u16[i]) != 0) << i;
    }
    return mask;
}

STAND_IN uint64_t zmm_cmpeq_epi8_mask(zmm a, zmm b) {
    uint64_t mask = 0;
    for (int i = 0; i < 64; i++) {
        mask |= (uint64_t)(a.u8[i] == b.u8[i]) << i;
    }
    return mask;
}

STAND_IN void zmm_store(void *to, zmm a) {
    memcpy(to, &a, sizeof a);
}

#define COPIES(type, value) zmm_copies((type[]){value}, sizeof(type))

// Compilers define some intrinsics as macros.
#undef _mm512_inserti64x4
#undef _mm512_setr_epi32
#undef _mm512_cmpeq_epi8_mask
#undef _mm512_shuffle_ps
#undef _mm512_mask_blend_epi16
#define __m512 zmm
#define __m512i zmm
#define _mm512_loadu_si512(at) zmm_copies(at, 64)
#define _mm512_loadu_ps(at) zmm_copies(at, 64)
#define _mm512_storeu_si512 zmm_store
#define _mm512_storeu_ps zmm_store
#define _mm512_broadcast_i64x4(a) COPIES(__m256i, a)
#define _mm512_broadcast_i32x4(a) COPIES(__m128i, a)
#define _mm512_castsi256_si512(a) zmm_blend_epi32(0xff00, COPIES(__m256i, a), COPIES(int, -1))
#define _mm512_castsi512_ps(a) (a)
#define _mm512_inserti64x4(a, b, half) zmm_blend_epi32(0xff << 8 * (half), a, COPIES(__m256i, b))
#define _mm512_mask_broadcast_i32x4(a, mask, b) zmm_blend_epi32(mask, a, COPIES(__m128i, b))
#define _mm512_mask_blend_epi32 zmm_blend_epi32
#define _mm512_set1_epi16(a) COPIES(short, a)
#define _mm512_set1_epi32(a) COPIES(int, a)
#define _mm512_set1_ps(a) COPIES(float, a)
#define _mm512_setr_epi32(...) ((zmm){.i32 = {__VA_ARGS__}})
#define _mm512_and_si512 zmm_and
#define _mm512_or_si512 zmm_or
#define _mm512_xor_si512 zmm_xor
#define _mm512_cmpeq_epi8_mask zmm_cmpeq_epi8_mask
#define _mm512_cvtph_ps(a) zmm_cvtph_ps(COPIES(__m256i, a))
#define _mm512_cvtepu16_epi32(a) zmm_cvtepu16_epi32(COPIES(__m256i, a))
#define _mm512_cvtepu8_epi16(a) zmm_cvtepu8_epi16(COPIES(__m256i, a))
#define _mm512_castps_si512(a) (a)
#define _mm512_mask_blend_epi16 zmm_blend_epi16
#define _mm512_test_epi16_mask zmm_test_epi16_mask
#define _mm512_permutex2var_epi16 zmm_permutex2var_epi16
#define _mm512_fmadd_ps zmm_fmadd_ps
#define _mm512_add_epi16 zmm_add_epi16
#define _mm512_sub_epi32 zmm_sub_epi32
#define _mm512_sub_epi8 zmm_sub_epi8
#define _mm512_sub_epi16 zmm_sub_epi16
#define _mm512_mullo_epi16 zmm_mullo_epi16
#define _mm512_max_epi16 zmm_max_epi16
#define _mm512_slli_epi16 zmm_slli_epi16
#define _mm512_srli_epi16 zmm_srli_epi16
#define _mm512_srai_epi16 zmm_srai_epi16
#define _mm512_slli_epi32 zmm_slli_epi32
#define _mm512_add_epi32 zmm_add_epi32
#define _mm512_movm_epi8 zmm_movm_epi8
#define _mm512_shuffle_epi8 zmm_shuffle_epi8
#define _mm512_madd_epi16 zmm_madd_epi16
#define _mm512_dpwssd_epi32 zmm_dpwssd_epi32
#define _mm512_cvttps_epi32 zmm_cvttps_epi32
#define _mm512_cvtepi32_ps zmm_cvtepi32_ps
#define _mm512_add_ps zmm_add_ps
#define _mm512_max_ps zmm_max_ps
#define _mm512_mul_ps zmm_mul_ps
#define _mm512_shuffle_ps zmm_shuffle_ps
#define _mm512_permutex2var_ps zmm_permutex2var_ps

#undef PYKLS_I32_LANES
#undef PYKLS_AS
#undef PYKLS_PIN
#define PYKLS_I32_LANES(plain) plain
#define PYKLS_AS(type, vector) (vector)
#define PYKLS_PIN(vector) ((void)0)

// Each maker's tile in turn.
static bool is_amd;
#define pykls_is_amd() (is_amd = !is_amd)

#define PYKLS_FEATURES "avx2,f16c"
#define pykls_exact_avx512_vnni emulated_avx512_vnni
#include "exact/cpu/avx512_vnni.c"

#endif
