// Vectors of one row, as pairs of NEON registers. vectors_avx2.h explains the names.

#ifndef PYKLS_VECTORS_NEON_H
#define PYKLS_VECTORS_NEON_H

#include <arm_neon.h>

#include "../quant/fp16.h"
#include "simd.h"

enum { VECTOR_ROWS = 1 };

typedef struct {
    int16x8_t low, high;
} i16v;
typedef struct {
    int32x4_t low, high;
} i32v;
typedef struct {
    float32x4_t low, high;
} f32v;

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
#define BYTES_LESS(a, b) AS_I16(vsubq_u8(AS_U8(a), AS_U8(b)))
#define LOOK_UP(table, indices) AS_I16(vqtbl1q_u8(AS_U8(table), AS_U8(indices)))
#define SHIFT_UNSIGNED(a, by) vreinterpretq_s16_u16(vshlq_u16(vreinterpretq_u16_s16(a), by))

ON_HALVES_2(i16v, i16v_and, i16v, vandq_s16)
ON_HALVES_2(i16v, i16v_or, i16v, vorrq_s16)
ON_HALVES_2(i16v, i16v_xor, i16v, veorq_s16)
ON_HALVES_1(i16v, i16v_from_f32, f32v, vreinterpretq_s16_f32)
ON_HALVES_2(i16v, i16v_add, i16v, vaddq_s16)
ON_HALVES_2(i16v, i16v_sub, i16v, vsubq_s16)
ON_HALVES_2(i16v, i16v_mul, i16v, vmulq_s16)
ON_HALVES_2(i16v, i16v_max, i16v, vmaxq_s16)
ON_HALVES_2(i16v, u8v_sub, i16v, BYTES_LESS)
ON_HALVES_2(i16v, u8v_cmpeq, i16v, EQUAL)
ON_HALVES_2(i16v, u8v_shuffle, i16v, LOOK_UP)
ON_HALVES_2(i16v, shift_signed, i16v, vshlq_s16)
ON_HALVES_2(i16v, shift_unsigned, i16v, SHIFT_UNSIGNED)
ON_HALVES_2(i32v, i32v_add, i32v, vaddq_s32)
ON_HALVES_2(i32v, i32v_sub, i32v, vsubq_s32)
ON_HALVES_1(i32v, i32v_from_i16, i16v, vreinterpretq_s32_s16)
ON_HALVES_1(i32v, i32v_trunc, f32v, vcvtq_s32_f32)
ON_HALVES_2(f32v, f32v_add, f32v, vaddq_f32)
ON_HALVES_2(f32v, f32v_mul, f32v, vmulq_f32)
ON_HALVES_2(f32v, f32v_max, f32v, vmaxq_f32)
ON_HALVES_1(f32v, f32v_from_bits, i32v, vreinterpretq_f32_s32)
ON_HALVES_1(f32v, f32v_from_i32, i32v, vcvtq_f32_s32)

#define HALF_AT(at) AS_I16(vld1q_u8((const uint8_t *)(at)))
#define i16v_load(at) ((i16v){HALF_AT(at), HALF_AT((const uint8_t *)(at) + 16)})
#define i16v_repeat i16v_load
#define i16v_gather(at, next) ((void)(next), i16v_load(at))
#define i16v_gather128(at, next) ((void)(next), both(HALF_AT(at)))
#define i16v_gather32(at, next)                                                                    \
    ((void)(next), both(vreinterpretq_s16_u32(vdupq_n_u32(pykls_load_32(at)))))
#define i16v_set1(value) both(vdupq_n_s16((int16_t)(value)))
#define i16v_join(first, second) ((i16v){(first).low, (second).high})
#define i16v_sll(value, bits) shift_signed(value, i16v_set1(bits))
#define i16v_srl(value, bits) shift_unsigned(value, i16v_set1(-(bits)))
#define i16v_sra(value, bits) shift_signed(value, i16v_set1(-(bits)))
#define i32v_load(at) ((i32v){vld1q_s32(at), vld1q_s32((at) + 4)})
#define f32v_load(at) ((f32v){vld1q_f32(at), vld1q_f32((at) + 4)})
#define f32v_repeat f32v_load
#define f32v_set1(value) ((f32v){vdupq_n_f32(value), vdupq_n_f32(value)})
#define f32v_spread(at) f32v_set1(*(at))
#define f32v_load_f16(at) widen_f16(vreinterpretq_u16_s16(HALF_AT(at)))
#define f32v_gather(at, next) ((void)(next), f32v_load((const float *)(at)))
#define f32v_gather_f16(at, next) ((void)(next), f32v_load_f16(at))
#define f32v_gather_bf16(at, next) ((void)(next), widen_bf16(HALF_AT(at)))
#define f32v_gather1_f16(at, next) ((void)(next), widen_f16(vdupq_n_u16(pykls_load_16(at))))
#ifdef __GNUC__
#define prefetch(at) __builtin_prefetch((const void *)(at))
#else
#define prefetch(at) ((void)(at))
#endif

// Each product has a sum of its own, which takes one instruction for four. Neighbours meet last.
typedef struct {
    int32x4_t a, b, c, d;
} dotv;

PYKLS_INLINE dotv dotv_of(i16v x, i16v y) {
    return (dotv){vmull_s16(vget_low_s16(x.low), vget_low_s16(y.low)), vmull_high_s16(x.low, y.low),
                  vmull_s16(vget_low_s16(x.high), vget_low_s16(y.high)),
                  vmull_high_s16(x.high, y.high)};
}

PYKLS_INLINE dotv dotv_add(dotv sum, i16v x, i16v y) {
    return (dotv){vmlal_s16(sum.a, vget_low_s16(x.low), vget_low_s16(y.low)),
                  vmlal_high_s16(sum.b, x.low, y.low),
                  vmlal_s16(sum.c, vget_low_s16(x.high), vget_low_s16(y.high)),
                  vmlal_high_s16(sum.d, x.high, y.high)};
}

PYKLS_INLINE i32v dotv_lanes(dotv sum) {
    return (i32v){vpaddq_s32(sum.a, sum.b), vpaddq_s32(sum.c, sum.d)};
}

PYKLS_INLINE dotv dotv_from_lanes(i32v sum) {
    const int32x4_t zero = vdupq_n_s32(0);
    return (dotv){vzip1q_s32(sum.low, zero), vzip2q_s32(sum.low, zero), vzip1q_s32(sum.high, zero),
                  vzip2q_s32(sum.high, zero)};
}

PYKLS_INLINE f32v f32v_fma(f32v sum, f32v a, f32v b) {
    return (f32v){vfmaq_f32(sum.low, a.low, b.low), vfmaq_f32(sum.high, a.high, b.high)};
}

PYKLS_INLINE i16v both(int16x8_t half) {
    return (i16v){half, half};
}

PYKLS_INLINE void i16v_store(int16_t *at, i16v value) {
    vst1q_s16(at, value.low);
    vst1q_s16(at + 8, value.high);
}

PYKLS_INLINE void i32v_store(int32_t *at, i32v value) {
    vst1q_s32(at, value.low);
    vst1q_s32(at + 4, value.high);
}

PYKLS_INLINE void f32v_store(float *at, f32v value) {
    vst1q_f32(at, value.low);
    vst1q_f32(at + 4, value.high);
}

PYKLS_INLINE f32v widen_f16(uint16x8_t bits) {
    return (f32v){vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(bits))),
                  vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(bits)))};
}

PYKLS_INLINE f32v widen_bf16(int16x8_t bits) {
    return (f32v){vreinterpretq_f32_s32(vshll_n_s16(vget_low_s16(bits), 16)),
                  vreinterpretq_f32_s32(vshll_high_n_s16(bits, 16))};
}

PYKLS_INLINE float32x4_t four_sums(const f32v *v) {
    const float32x4_t first =
        vpaddq_f32(vpaddq_f32(v[0].low, v[0].high), vpaddq_f32(v[1].low, v[1].high));
    const float32x4_t second =
        vpaddq_f32(vpaddq_f32(v[2].low, v[2].high), vpaddq_f32(v[3].low, v[3].high));
    return vpaddq_f32(first, second);
}

PYKLS_INLINE f32v f32v_hsums(const f32v *eight) {
    return (f32v){four_sums(eight), four_sums(eight + 4)};
}

#endif
