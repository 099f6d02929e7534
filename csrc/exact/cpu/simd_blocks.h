// Turns blocks of each quantized type into integers, a chunk at a time. `type` is a constant at
// every call, so that each type gets code of its own.

#ifndef PYKLS_SIMD_BLOCKS_H
#define PYKLS_SIMD_BLOCKS_H

typedef struct {
    words evens, odds;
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
PYKLS_INLINE words bits_of(words bytes, int from, int count, int to) {
    const words moved = from > to   ? words_right(bytes, from - to)
                        : from < to ? words_left(bytes, to - from)
                                    : bytes;
    return words_and(moved, words_of((((1 << count) - 1) << to) * 0x0101));
}

PYKLS_INLINE chunk signed_bytes(words bytes) {
    return (chunk){words_right_signed(words_left(bytes, 8), 8), words_right_signed(bytes, 8)};
}

PYKLS_INLINE chunk biased_bytes(words bytes, int bias) {
    const words evens = words_and(bytes, words_of(0xff)), odds = words_right(bytes, 8);
    if (!bias) {
        return (chunk){evens, odds};
    }
    return (chunk){words_subtract(evens, words_of(bias)), words_subtract(odds, words_of(bias))};
}

// The low halves of 16 bytes, then their high halves.
PYKLS_INLINE words nibbles(const uint8_t *at) {
    const words bytes = words_twice(at);
    return words_and(words_join(bytes, words_right(bytes, 4)), words_of(0x0f0f));
}

// 32 bits, each as the fifth of a byte.
PYKLS_INLINE words fifth_bits(const uint8_t *at) {
    static const uint64_t homes[] = {0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303};
    const words bytes = bytes_look_up(words_of_32(load_32(at)), words_load(homes));
    const words places = words_of_64(0x8040201008040201u);
    return words_and(bytes_equal(words_and(bytes, places), places), words_of(0x1010));
}

PYKLS_INLINE chunk flat_chunk(int type, const uint8_t *block) {
    switch (type) {
    case PYKLS_Q4_0:
        return biased_bytes(nibbles(block + 2), 8);
    case PYKLS_Q4_1:
        return biased_bytes(nibbles(block + 4), 0);
    case PYKLS_Q5_0:
        return biased_bytes(words_or(nibbles(block + 6), fifth_bits(block + 2)), 16);
    case PYKLS_Q5_1:
        return biased_bytes(words_or(nibbles(block + 8), fifth_bits(block + 4)), 0);
    case PYKLS_IQ4_NL:
        return signed_bytes(bytes_look_up(words_twice(PYKLS_NONLINEAR), nibbles(block + 2)));
    default:
        return signed_bytes(words_load(block + 2));
    }
}

// The levels of a k-quant's i-th chunk.
PYKLS_INLINE chunk k_levels(int type, const uint8_t *block, int i) {
    switch (type) {
    case PYKLS_Q2_K:
        return biased_bytes(bits_of(words_load(block + 16 + i / 4 * 32), i % 4 * 2, 2, 0), 0);
    case PYKLS_Q3_K:
        return biased_bytes(words_or(bits_of(words_load(block + 32 + i / 4 * 32), i % 4 * 2, 2, 0),
                                     bits_of(words_load(block), i, 1, 2)),
                            4);
    case PYKLS_Q4_K: {
        const words bytes = words_load(block + 16 + i / 2 * 32), four = words_of(15);
        return i % 2 ? (chunk){words_and(words_right(bytes, 4), four), words_right(bytes, 12)}
                     : (chunk){words_and(bytes, four), words_and(words_right(bytes, 8), four)};
    }
    case PYKLS_Q5_K:
        return biased_bytes(words_or(bits_of(words_load(block + 48 + i / 2 * 32), i % 2 * 4, 4, 0),
                                     bits_of(words_load(block + 16), i, 1, 4)),
                            0);
    default: {
        const words low = words_load(block + i / 4 * 64 + i % 2 * 32);
        const words high = words_load(block + 128 + i / 4 * 32);
        return biased_bytes(
            words_or(bits_of(low, i / 2 % 2 * 4, 4, 0), bits_of(high, i % 4 * 2, 2, 4)), 32);
    }
    }
}

// The eight scales, or mins, of Q4_K or Q5_K.
PYKLS_INLINE uint64_t six_bit_factors(const uint8_t *block, bool are_mins) {
    const uint32_t first = load_32(block + 4 + 4 * are_mins), rest = load_32(block + 12);
    const uint32_t second = (rest >> 4 * are_mins & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
    return (first & 0x3f3f3f3f) | (uint64_t)second << 32;
}

// Word i of each half is the scale of that half of chunk i.
PYKLS_INLINE words k_scales(int type, const uint8_t *block) {
    if (type == PYKLS_Q4_K || type == PYKLS_Q5_K) {
        static const uint8_t twice[] = {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
        const words bytes = words_of_64(six_bit_factors(block, false));
        return words_right(bytes_look_up(bytes, words_twice(twice)), 8);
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
        scales = biased_bytes(words_twice(joined), 32);
    } else if (type == PYKLS_Q2_K) {
        scales = biased_bytes(bits_of(words_twice(block), 0, 4, 0), 0);
    } else {
        scales = signed_bytes(words_twice(block + 192));
    }
    return words_join(scales.evens, scales.odds);
}

PYKLS_INLINE chunk k_chunk(int type, const uint8_t *block, words scales, int i) {
    const words scale = bytes_look_up(scales, words_of(0x0100 + 0x0202 * i));
    const chunk levels = k_levels(type, block, i);
    return (chunk){words_multiply(levels.evens, scale), words_multiply(levels.odds, scale)};
}

// Writes those of the block with this number, if the type has any.
PYKLS_INLINE void write_offsets(int type, const uint8_t *block, int64_t number, float *offsets) {
    if (type == PYKLS_Q4_1 || type == PYKLS_Q5_1) {
        float lanes[PYKLS_WIDTH];
        floats_store(lanes, floats_of_half(block + 2));
        offsets[number] = lanes[0];
    } else if (type == PYKLS_Q4_K || type == PYKLS_Q5_K) {
        const floats factor = floats_multiply(floats_of_half(block + 2), floats_of(-1));
        const floats mins = floats_of_bytes(six_bit_factors(block, true));
        floats_store(offsets + 8 * number, floats_multiply(factor, mins));
    } else if (type == PYKLS_Q2_K) {
        const floats factor = floats_multiply(floats_of_half(block + 82), floats_of(-1));
        for (int at = 0; at < 16; at += 8) {
            const floats mins = floats_of_bytes(load_64(block + at) >> 4 & 0x0f0f0f0f0f0f0f0f);
            floats_store(offsets + 16 * number + at, floats_multiply(factor, mins));
        }
    }
}

#endif
