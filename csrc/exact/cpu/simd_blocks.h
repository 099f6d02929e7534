// Turns blocks of each quantized type into integers, a chunk at a time. `type` is a constant at
// every call, so that each type gets code of its own.

#ifndef PYKLS_SIMD_BLOCKS_H
#define PYKLS_SIMD_BLOCKS_H

typedef struct {
    i16x16 evens, odds;
} chunk;

PYKLS_INLINE bool is_k_quant(int type) {
    return type >= PYKLS_Q2_K && type <= PYKLS_Q6_K;
}

PYKLS_INLINE uint32_t load_32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

PYKLS_INLINE uint64_t load_64(const uint8_t *at) {
    return load_32(at) | (uint64_t)load_32(at + 4) << 32;
}

// In each byte, moves `count` bits from one place to another, and clears the others.
PYKLS_INLINE i16x16 bits_of(i16x16 bytes, int from, int count, int to) {
    const i16x16 moved = from > to   ? i16x16_srl(bytes, from - to)
                         : from < to ? i16x16_sll(bytes, to - from)
                                     : bytes;
    return i16x16_and(moved, i16x16_set1((((1 << count) - 1) << to) * 0x0101));
}

PYKLS_INLINE chunk signed_bytes(i16x16 bytes) {
    return (chunk){i16x16_sra(i16x16_sll(bytes, 8), 8), i16x16_sra(bytes, 8)};
}

PYKLS_INLINE chunk biased_bytes(i16x16 bytes, int bias) {
    const i16x16 evens = i16x16_and(bytes, i16x16_set1(0xff)), odds = i16x16_srl(bytes, 8);
    if (!bias) {
        return (chunk){evens, odds};
    }
    return (chunk){i16x16_sub(evens, i16x16_set1(bias)), i16x16_sub(odds, i16x16_set1(bias))};
}

// The low halves of 16 bytes, then their high halves.
PYKLS_INLINE i16x16 nibbles(const uint8_t *at) {
    const i16x16 bytes = i16x16_broadcast128(at);
    return i16x16_and(i16x16_join(bytes, i16x16_srl(bytes, 4)), i16x16_set1(0x0f0f));
}

// 32 bits, each as the fifth of a byte.
PYKLS_INLINE i16x16 fifth_bits(const uint8_t *at) {
    static const uint64_t homes[] = {0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303};
    const i16x16 bytes = u8x32_shuffle(i16x16_set1_32(load_32(at)), i16x16_load(homes));
    const i16x16 places = i16x16_set1_64(0x8040201008040201u);
    return i16x16_and(u8x32_cmpeq(i16x16_and(bytes, places), places), i16x16_set1(0x1010));
}

PYKLS_INLINE chunk flat_chunk(int type, const uint8_t *block) {
    switch (type) {
    case PYKLS_Q4_0:
        return biased_bytes(nibbles(block + 2), 8);
    case PYKLS_Q4_1:
        return biased_bytes(nibbles(block + 4), 0);
    case PYKLS_Q5_0:
        return biased_bytes(i16x16_or(nibbles(block + 6), fifth_bits(block + 2)), 16);
    case PYKLS_Q5_1:
        return biased_bytes(i16x16_or(nibbles(block + 8), fifth_bits(block + 4)), 0);
    case PYKLS_IQ4_NL:
        return signed_bytes(
            u8x32_shuffle(i16x16_broadcast128(PYKLS_KVALUES_IQ4NL), nibbles(block + 2)));
    default:
        return signed_bytes(i16x16_load(block + 2));
    }
}

// The levels of a k-quant's i-th chunk.
PYKLS_INLINE chunk k_levels(int type, const uint8_t *block, int i) {
    switch (type) {
    case PYKLS_Q2_K:
        return biased_bytes(bits_of(i16x16_load(block + 16 + i / 4 * 32), i % 4 * 2, 2, 0), 0);
    case PYKLS_Q3_K:
        return biased_bytes(
            i16x16_or(bits_of(i16x16_load(block + 32 + i / 4 * 32), i % 4 * 2, 2, 0),
                      bits_of(i16x16_load(block), i, 1, 2)),
            4);
    case PYKLS_Q4_K: {
        const i16x16 bytes = i16x16_load(block + 16 + i / 2 * 32), four = i16x16_set1(15);
        return i % 2 ? (chunk){i16x16_and(i16x16_srl(bytes, 4), four), i16x16_srl(bytes, 12)}
                     : (chunk){i16x16_and(bytes, four), i16x16_and(i16x16_srl(bytes, 8), four)};
    }
    case PYKLS_Q5_K:
        return biased_bytes(
            i16x16_or(bits_of(i16x16_load(block + 48 + i / 2 * 32), i % 2 * 4, 4, 0),
                      bits_of(i16x16_load(block + 16), i, 1, 4)),
            0);
    default: {
        const i16x16 low = i16x16_load(block + i / 4 * 64 + i % 2 * 32);
        const i16x16 high = i16x16_load(block + 128 + i / 4 * 32);
        return biased_bytes(
            i16x16_or(bits_of(low, i / 2 % 2 * 4, 4, 0), bits_of(high, i % 4 * 2, 2, 4)), 32);
    }
    }
}

// The eight scales, or mins, of Q4_K or Q5_K.
PYKLS_INLINE uint64_t scales_mins_k4(const uint8_t *block, bool are_mins) {
    const uint32_t first = load_32(block + 4 + 4 * are_mins), rest = load_32(block + 12);
    const uint32_t second = (rest >> 4 * are_mins & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    return (first & 0x3f3f3f3f) | (uint64_t)second << 32;
}

// Lane i of each half is the scale of that half of chunk i.
PYKLS_INLINE i16x16 k_scales(int type, const uint8_t *block) {
    if (type == PYKLS_Q4_K || type == PYKLS_Q5_K) {
        static const uint8_t twice[] = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
        const i16x16 bytes = i16x16_set1_64(scales_mins_k4(block, false));
        return i16x16_srl(u8x32_shuffle(bytes, i16x16_broadcast128(twice)), 8);
    }
    chunk scales;
    if (type == PYKLS_Q3_K) {
        const uint32_t a = load_32(block + 96), b = load_32(block + 100),
                       high = load_32(block + 104);
        const uint32_t low[] = {a, b, a >> 4, b >> 4};
        uint32_t joined[4];
        for (int i = 0; i < 4; i++) {
            joined[i] = (low[i] & 0x0f0f0f0f) | (high >> 2 * i & 0x03030303) << 4;
        }
        scales = biased_bytes(i16x16_broadcast128(joined), 32);
    } else if (type == PYKLS_Q2_K) {
        scales = biased_bytes(bits_of(i16x16_broadcast128(block), 0, 4, 0), 0);
    } else {
        scales = signed_bytes(i16x16_broadcast128(block + 192));
    }
    return i16x16_join(scales.evens, scales.odds);
}

PYKLS_INLINE chunk k_chunk(int type, const uint8_t *block, i16x16 scales, int i) {
    const i16x16 scale = u8x32_shuffle(scales, i16x16_set1(0x0100 + 0x0202 * i));
    const chunk levels = k_levels(type, block, i);
    return (chunk){i16x16_mul(levels.evens, scale), i16x16_mul(levels.odds, scale)};
}

// Writes those of the block with this number, if the type has any.
PYKLS_INLINE void write_offsets(int type, const uint8_t *block, int64_t number, float *offsets) {
    if (type == PYKLS_Q4_1 || type == PYKLS_Q5_1) {
        float lanes[PYKLS_WIDTH];
        f32x8_store(lanes, f32x8_set1_f16(block + 2));
        offsets[number] = lanes[0];
    } else if (type == PYKLS_Q4_K || type == PYKLS_Q5_K) {
        const f32x8 factor = f32x8_mul(f32x8_set1_f16(block + 2), f32x8_set1(-1));
        const f32x8 mins = f32x8_from_u8(scales_mins_k4(block, true));
        f32x8_store(offsets + 8 * number, f32x8_mul(factor, mins));
    } else if (type == PYKLS_Q2_K) {
        const f32x8 factor = f32x8_mul(f32x8_set1_f16(block + 82), f32x8_set1(-1));
        for (int at = 0; at < 16; at += 8) {
            const f32x8 mins = f32x8_from_u8(load_64(block + at) >> 4 & 0x0f0f0f0f0f0f0f0f);
            f32x8_store(offsets + 16 * number + at, f32x8_mul(factor, mins));
        }
    }
}

#endif
