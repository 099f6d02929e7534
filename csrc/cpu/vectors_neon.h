// Vectors of 256 bits as pairs of NEON registers. vectors_avx2.h explains the names.

#ifndef PYKLS_VECTORS_NEON_H
#define PYKLS_VECTORS_NEON_H

#include <arm_neon.h>

#include "../quant/fp16.h"
#include "simd.h"

typedef struct {
    int16x8_t low, high;
} i16x16;
typedef struct {
    int32x4_t low, high;
} i32x8;
typedef struct {
    float32x4_t low, high;
} f32x8;

#define ON_HALVES_1(result, name, argument, function)                                              \
    PYKLS_INLINE result name(argument a) {                                                         \
        return (result){function(a.low), function(a.high)};                                        \
    }
#define ON_HALVES_2(result, name, argument, function)                                              \
    PYKLS_INLINE result name(argument a, argument b) {                                             \
        return (result){function(a.low, b.low), function(a.high, b.high)};                         \
    }
#define AS_U8 vreinterpretq_u8_s16
#define AS_I16 vreinterpretq_s16_u8
#define EQUAL(a, b) AS_I16(vceqq_u8(AS_U8(a), AS_U8(b)))
#define LOOK_UP(table, indices) AS_I16(vqtbl1q_u8(AS_U8(table), AS_U8(indices)))
#define PAIRS(a, b) vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
#define SHIFT_UNSIGNED(a, by) vreinterpretq_s16_u16(vshlq_u16(vreinterpretq_u16_s16(a), by))

ON_HALVES_2(i16x16, i16x16_and, i16x16, vandq_s16)
ON_HALVES_2(i16x16, i16x16_or, i16x16, vorrq_s16)
ON_HALVES_2(i16x16, i16x16_sub, i16x16, vsubq_s16)
ON_HALVES_2(i16x16, i16x16_mul, i16x16, vmulq_s16)
ON_HALVES_2(i16x16, i16x16_max, i16x16, vmaxq_s16)
ON_HALVES_2(i16x16, u8x32_cmpeq, i16x16, EQUAL)
ON_HALVES_2(i16x16, u8x32_shuffle, i16x16, LOOK_UP)
ON_HALVES_2(i16x16, shift_signed, i16x16, vshlq_s16)
ON_HALVES_2(i16x16, shift_unsigned, i16x16, SHIFT_UNSIGNED)
ON_HALVES_2(i32x8, i32x8_add, i32x8, vaddq_s32)
ON_HALVES_2(i32x8, i32x8_madd, i16x16, PAIRS)
ON_HALVES_1(i32x8, i32x8_trunc, f32x8, vcvtq_s32_f32)
ON_HALVES_2(f32x8, f32x8_add, f32x8, vaddq_f32)
ON_HALVES_2(f32x8, f32x8_mul, f32x8, vmulq_f32)
ON_HALVES_1(f32x8, f32x8_from_i32, i32x8, vcvtq_f32_s32)

#define HALF_AT(at) AS_I16(vld1q_u8((const uint8_t *)(at)))
#define i16x16_load(at) ((i16x16){HALF_AT(at), HALF_AT((const uint8_t *)(at) + 16)})
#define i16x16_broadcast128(at) both(HALF_AT(at))
#define i16x16_set1(value) both(vdupq_n_s16((int16_t)(value)))
#define i16x16_set1_32(value) both(vreinterpretq_s16_u32(vdupq_n_u32(value)))
#define i16x16_set1_64(value) both(vreinterpretq_s16_u64(vdupq_n_u64(value)))
#define i16x16_join(first, second) ((i16x16){(first).low, (second).high})
#define i16x16_sll(value, bits) shift_signed(value, i16x16_set1(bits))
#define i16x16_srl(value, bits) shift_unsigned(value, i16x16_set1(-(bits)))
#define i16x16_sra(value, bits) shift_signed(value, i16x16_set1(-(bits)))
#define i32x8_zero() ((i32x8){vdupq_n_s32(0), vdupq_n_s32(0)})
#define f32x8_load(at) ((f32x8){vld1q_f32(at), vld1q_f32((at) + 4)})
#define f32x8_set1(value) ((f32x8){vdupq_n_f32(value), vdupq_n_f32(value)})
#define f32x8_set1_f16(at) widen_f16(vdupq_n_u16(pykls_load_16(at)))
#define f32x8_load_f16(at) widen_f16(vreinterpretq_u16_s16(HALF_AT(at)))
#define prefetch(at) ((void)(at))

PYKLS_INLINE i16x16 both(int16x8_t half) {
    return (i16x16){half, half};
}

PYKLS_INLINE void i16x16_store(int16_t *at, i16x16 value) {
    vst1q_s16(at, value.low);
    vst1q_s16(at + 8, value.high);
}

PYKLS_INLINE void f32x8_store(float *at, f32x8 value) {
    vst1q_f32(at, value.low);
    vst1q_f32(at + 4, value.high);
}

PYKLS_INLINE f32x8 widen_f16(uint16x8_t bits) {
    return (f32x8){vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(bits))),
                   vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(bits)))};
}

PYKLS_INLINE f32x8 f32x8_from_u8(uint64_t eight) {
    const uint16x8_t wide = vmovl_u8(vcreate_u8(eight));
    return (f32x8){vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))),
                   vcvtq_f32_u32(vmovl_high_u16(wide))};
}

PYKLS_INLINE f32x8 f32x8_load_bf16(const uint8_t *at) {
    const int16x8_t bits = HALF_AT(at);
    return (f32x8){vreinterpretq_f32_s32(vshll_n_s16(vget_low_s16(bits), 16)),
                   vreinterpretq_f32_s32(vshll_high_n_s16(bits, 16))};
}

PYKLS_INLINE float32x4_t four_sums(const f32x8 *v) {
    const float32x4_t first =
        vpaddq_f32(vpaddq_f32(v[0].low, v[0].high), vpaddq_f32(v[1].low, v[1].high));
    const float32x4_t second =
        vpaddq_f32(vpaddq_f32(v[2].low, v[2].high), vpaddq_f32(v[3].low, v[3].high));
    return vpaddq_f32(first, second);
}

PYKLS_INLINE f32x8 f32x8_hsums(const f32x8 *eight) {
    return (f32x8){four_sums(eight), four_sums(eight + 4)};
}

#endif
