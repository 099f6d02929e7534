// Vectors of 256 bits as pairs of NEON registers. vectors_avx2.h explains the names.

#ifndef PYKLS_VECTORS_NEON_H
#define PYKLS_VECTORS_NEON_H

typedef struct {
    int16x8_t low, high;
} words;
typedef struct {
    int32x4_t low, high;
} ints;
typedef struct {
    float32x4_t low, high;
} floats;

#define ON_HALVES_1(result, name, argument, function)                                              \
    PYKLS_INLINE result name(argument a) {                                                         \
        return (result){function(a.low), function(a.high)};                                        \
    }
#define ON_HALVES_2(result, name, argument, function)                                              \
    PYKLS_INLINE result name(argument a, argument b) {                                             \
        return (result){function(a.low, b.low), function(a.high, b.high)};                         \
    }
#define AS_BYTES vreinterpretq_u8_s16
#define AS_WORDS vreinterpretq_s16_u8
#define EQUAL(a, b) AS_WORDS(vceqq_u8(AS_BYTES(a), AS_BYTES(b)))
#define LOOK_UP(table, indices) AS_WORDS(vqtbl1q_u8(AS_BYTES(table), AS_BYTES(indices)))
#define PAIRS(a, b) vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
#define SHIFT_UNSIGNED(a, by) vreinterpretq_s16_u16(vshlq_u16(vreinterpretq_u16_s16(a), by))

ON_HALVES_2(words, words_and, words, vandq_s16)
ON_HALVES_2(words, words_or, words, vorrq_s16)
ON_HALVES_2(words, words_subtract, words, vsubq_s16)
ON_HALVES_2(words, words_multiply, words, vmulq_s16)
ON_HALVES_2(words, words_larger, words, vmaxq_s16)
ON_HALVES_2(words, bytes_equal, words, EQUAL)
ON_HALVES_2(words, bytes_look_up, words, LOOK_UP)
ON_HALVES_2(words, shift_signed, words, vshlq_s16)
ON_HALVES_2(words, shift_unsigned, words, SHIFT_UNSIGNED)
ON_HALVES_2(ints, ints_add, ints, vaddq_s32)
ON_HALVES_2(ints, ints_of_pairs, words, PAIRS)
ON_HALVES_1(ints, ints_truncated, floats, vcvtq_s32_f32)
ON_HALVES_2(floats, floats_add, floats, vaddq_f32)
ON_HALVES_2(floats, floats_multiply, floats, vmulq_f32)
ON_HALVES_1(floats, floats_of_ints, ints, vcvtq_f32_s32)

#define HALF_AT(at) AS_WORDS(vld1q_u8((const uint8_t *)(at)))
#define words_load(at) ((words){HALF_AT(at), HALF_AT((const uint8_t *)(at) + 16)})
#define words_twice(at) both(HALF_AT(at))
#define words_of(value) both(vdupq_n_s16((int16_t)(value)))
#define words_of_32(value) both(vreinterpretq_s16_u32(vdupq_n_u32(value)))
#define words_of_64(value) both(vreinterpretq_s16_u64(vdupq_n_u64(value)))
#define words_join(first, second) ((words){(first).low, (second).high})
#define words_left(value, bits) shift_signed(value, words_of(bits))
#define words_right(value, bits) shift_unsigned(value, words_of(-(bits)))
#define words_right_signed(value, bits) shift_signed(value, words_of(-(bits)))
#define ints_zero() ((ints){vdupq_n_s32(0), vdupq_n_s32(0)})
#define floats_load(at) ((floats){vld1q_f32(at), vld1q_f32((at) + 4)})
#define floats_of(value) ((floats){vdupq_n_f32(value), vdupq_n_f32(value)})
#define floats_of_half(at) widen_halves(vdupq_n_u16(pykls_load_16(at)))
#define floats_of_halves(at) widen_halves(vreinterpretq_u16_s16(HALF_AT(at)))
#define fetch_early(at) ((void)(at))

PYKLS_INLINE words both(int16x8_t half) {
    return (words){half, half};
}

PYKLS_INLINE void words_store(int16_t *at, words value) {
    vst1q_s16(at, value.low);
    vst1q_s16(at + 8, value.high);
}

PYKLS_INLINE void floats_store(float *at, floats value) {
    vst1q_f32(at, value.low);
    vst1q_f32(at + 4, value.high);
}

PYKLS_INLINE floats widen_halves(uint16x8_t bits) {
    return (floats){vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(bits))),
                    vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(bits)))};
}

PYKLS_INLINE floats floats_of_bytes(uint64_t eight) {
    const uint16x8_t wide = vmovl_u8(vcreate_u8(eight));
    return (floats){vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))),
                    vcvtq_f32_u32(vmovl_high_u16(wide))};
}

PYKLS_INLINE floats floats_of_bfloats(const uint8_t *at) {
    const int16x8_t bits = HALF_AT(at);
    return (floats){vreinterpretq_f32_s32(vshll_n_s16(vget_low_s16(bits), 16)),
                    vreinterpretq_f32_s32(vshll_high_n_s16(bits, 16))};
}

PYKLS_INLINE float32x4_t four_sums(const floats *v) {
    const float32x4_t first =
        vpaddq_f32(vpaddq_f32(v[0].low, v[0].high), vpaddq_f32(v[1].low, v[1].high));
    const float32x4_t second =
        vpaddq_f32(vpaddq_f32(v[2].low, v[2].high), vpaddq_f32(v[3].low, v[3].high));
    return vpaddq_f32(first, second);
}

PYKLS_INLINE floats floats_of_sums(const floats *eight) {
    return (floats){four_sums(eight), four_sums(eight + 4)};
}

#endif
