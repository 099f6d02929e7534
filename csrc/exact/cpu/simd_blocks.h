// Turns blocks of each quantized type into integers, a chunk at a time. `type` is a constant at
// every call, so that each type gets code of its own.

#ifndef PYKLS_SIMD_BLOCKS_H
#define PYKLS_SIMD_BLOCKS_H

#include <math.h>

#include "../arithmetic/weights.h"
#include "simd_floats.h"

typedef struct {
    i16v evens, odds;
} chunk;

#define BYTES_32(block, offset) i16v_gather((block).at + (offset), (block).next)
#define BYTES_16(block, offset) i16v_gather128((block).at + (offset), (block).next)
#define BYTES_4(block, offset) i16v_gather32((block).at + (offset), (block).next)
#define HALF_FLOAT(block, offset) f32v_gather1_f16((block).at + (offset), (block).next)
#define TABLE_16(table) i16v_gather128((const uint8_t *)(table), 0)

enum { NIL = 128 }; // shuffles in a zero

PYKLS_INLINE bool is_iq3(int type) {
    return type == PYKLS_IQ3_XXS || type == PYKLS_IQ3_S;
}

PYKLS_INLINE bool is_iq1(int type) {
    return type == PYKLS_IQ1_S || type == PYKLS_IQ1_M;
}

PYKLS_INLINE bool has_grid(int type) {
    return is_iq1(type) || is_iq3(type) || type == PYKLS_IQ2_XXS || type == PYKLS_IQ2_XS ||
           type == PYKLS_IQ2_S;
}

// Here, any type with blocks of 256.
PYKLS_INLINE bool is_k_quant(int type) {
    return (type >= PYKLS_Q2_K && type <= PYKLS_Q6_K) || type == PYKLS_IQ4_XS || has_grid(type);
}

// In each byte, moves `count` bits from one place to another, and clears the others.
PYKLS_INLINE i16v bits_of(i16v bytes, int from, int count, int to) {
    const i16v moved = from > to   ? i16v_srl(bytes, from - to)
                       : from < to ? i16v_sll(bytes, to - from)
                                   : bytes;
    return i16v_and(moved, i16v_set1((((1 << count) - 1) << to) * 0x0101));
}

PYKLS_INLINE chunk signed_bytes(i16v bytes) {
    return (chunk){i16v_sra(i16v_sll(bytes, 8), 8), i16v_sra(bytes, 8)};
}

PYKLS_INLINE chunk biased_bytes(i16v bytes, int bias) {
    const i16v evens = i16v_and(bytes, i16v_set1(0xff)), odds = i16v_srl(bytes, 8);
    if (!bias) {
        return (chunk){evens, odds};
    }
    return (chunk){i16v_sub(evens, i16v_set1(bias)), i16v_sub(odds, i16v_set1(bias))};
}

// The low halves of 16 bytes, then their high halves.
PYKLS_INLINE i16v nibbles(i16v bytes) {
    return i16v_and(i16v_join(bytes, i16v_srl(bytes, 4)), i16v_set1(0x0f0f));
}

// 32 bits, each as a whole byte.
PYKLS_INLINE i16v bits_as_bytes(i16v copies) {
    static const uint64_t homes[] = {0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303};
    static const uint64_t masks[] = {0x8040201008040201, 0x8040201008040201};
    const i16v bytes = u8v_shuffle(copies, i16v_repeat(homes)), places = TABLE_16(masks);
    return u8v_cmpeq(i16v_and(bytes, places), places);
}

PYKLS_INLINE i16v fifth_bits(i16v copies) {
    return i16v_and(bits_as_bytes(copies), i16v_set1(0x1010));
}

PYKLS_INLINE chunk looked_up(const int8_t levels[16], i16v indices) {
    return signed_bytes(u8v_shuffle(TABLE_16(levels), indices));
}

// A block of a type with a grid, after the look-ups.
typedef struct {
    uint8_t fields[PYKLS_TILE / 2], signs[PYKLS_TILE / 8];
    int8_t scales[PYKLS_MAX_GROUPS];
} grid_block;

#ifdef PYKLS_HAS_LOOK_UP
// IQ3's grids are small enough for vectors, which take four chunks at a time.
PYKLS_INLINE bool look_up_fields(int type, const uint8_t *block, int i, uint8_t *fields) {
    if (is_iq3(type) && i % 4 == 0) {
        const bool is_large = type == PYKLS_IQ3_S;
        i16v_store(fields + 16 * i, i16v_look_up(is_large ? PYKLS_IQ3_S_GRID : PYKLS_IQ3_XXS_GRID,
                                                 is_large ? 512 : 256, block + 2 + 8 * i,
                                                 pykls_load_32(block + 66 + i)));
    }
    return is_iq3(type);
}
#else
#define look_up_fields(type, block, i, fields) false
#endif

// The i-th chunk, for each row.
PYKLS_INLINE void read_grid(int type, source block, int i, grid_block *to) {
    const bool has_short_groups =
        type == PYKLS_IQ1_M || type == PYKLS_IQ2_XS || type == PYKLS_IQ2_S;
    const size_t bytes = is_iq3(type) ? 4 : 2;
    PYKLS_UNROLLED(row, VECTOR_ROWS) {
        const uint8_t *own = block.at + row * block.next;
        const bool has_fields = look_up_fields(type, own, i, to[row].fields);
        PYKLS_UNROLLED(quarter, 4) {
            const pykls_octet octet = pykls_grid_octet(type, own, 4 * i + quarter);
            if (!has_fields) {
                memcpy(to[row].fields + (4 * i + quarter) * bytes, &octet.fields, bytes);
            }
            to[row].signs[4 * i + quarter] = (uint8_t)octet.signs;
        }
        PYKLS_UNROLLED(half, 2) {
            const int group = has_short_groups ? 2 * i + half : i;
            to[row].scales[2 * i + half] = (int8_t)pykls_grid_scale(type, own, group);
        }
    }
}

// Of a grid_block. A field becomes an index into 16 levels, which its sign counts from the end.
PYKLS_INLINE chunk grid_levels(int type, source block, int i) {
    // Every other field of two bits stays in the upper half of its nibble, so 4 and 8 are 1 and 2.
    static const int8_t IQ1[] = {-7, 1, 9, 0, 1, 0, 0, 7, 9, 0, 0, -1, 0, 7, -1, -9};
    static const int8_t IQ2[] = {8, 25, 43, 0, 25, 0, 0, -43, 43, 0, 0, -25, 0, -43, -25, -8};
    static const int8_t IQ3_XXS[] = {4,   12,  20,  28,  36,  44,  52,  62,
                                     -62, -52, -44, -36, -28, -20, -12, -4};
    static const int8_t IQ3_S[] = {1, 3, 5, 7, 9, 11, 13, 15, -15, -13, -11, -9, -7, -5, -3, -1};
    static const uint32_t nibble_at[] = {0x01010000, 0x03030202, 0x05050404, 0x07070606,
                                         0x09090808, 0x0b0b0a0a, 0x0d0d0c0c, 0x0f0f0e0e};
    static const uint32_t pair_at[] = {0,          0x01010101, 0x02020202, 0x03030303,
                                       0x04040404, 0x05050505, 0x06060606, 0x07070707};
    static const uint32_t nibble_bits = 0xf00ff00f, pair_bits = 0xc0300c03;
    const bool is_wide = is_iq3(type);
    const i16v copies = u8v_shuffle(BYTES_16(block, i * (is_wide ? 16 : 8)),
                                    i16v_repeat(is_wide ? nibble_at : pair_at));
    const i16v fields =
        i16v_and(copies, i16v_gather32((const uint8_t *)(is_wide ? &nibble_bits : &pair_bits), 0));
    const i16v signs = bits_as_bytes(BYTES_4(block, offsetof(grid_block, signs) + 4 * i));
    const i16v indices =
        i16v_and(i16v_xor(i16v_or(fields, i16v_srl(fields, 4)), signs), i16v_set1(0x0f0f));
    const int8_t *levels = type == PYKLS_IQ3_S ? IQ3_S
                           : is_wide           ? IQ3_XXS
                           : is_iq1(type)      ? IQ1
                                               : IQ2;
    return looked_up(levels, indices);
}

PYKLS_INLINE chunk flat_chunk(int type, source block) {
    switch (type) {
    case PYKLS_Q4_0: { // each level stays where it is in its byte, which becomes the upper one
        const i16v bits = i16v_join(i16v_set1(0x0f0f), i16v_set1(0xf0f0));
        const i16v eights = i16v_join(i16v_set1(0x0808), i16v_set1(0x8080));
        const i16v levels = u8v_sub(i16v_and(BYTES_16(block, 2), bits), eights);
        return (chunk){i16v_sll(levels, 8), i16v_and(levels, i16v_set1(0xff00))};
    }
    case PYKLS_Q4_1:
        return biased_bytes(nibbles(BYTES_16(block, 4)), 0);
    case PYKLS_Q5_0:
        return biased_bytes(i16v_or(nibbles(BYTES_16(block, 6)), fifth_bits(BYTES_4(block, 2))),
                            16);
    case PYKLS_Q5_1:
        return biased_bytes(i16v_or(nibbles(BYTES_16(block, 8)), fifth_bits(BYTES_4(block, 4))), 0);
    case PYKLS_IQ4_NL:
        return looked_up(PYKLS_KVALUES_IQ4NL, nibbles(BYTES_16(block, 2)));
    case PYKLS_MXFP4:
        return looked_up(PYKLS_KVALUES_MXFP4, nibbles(BYTES_16(block, 1)));
    default: // loading a byte early puts the even levels where the odd ones are
        return (chunk){i16v_sra(BYTES_32(block, 1), 8), i16v_sra(BYTES_32(block, 2), 8)};
    }
}

// Q4_0's integers are too large by a power of two for each half, which spares shifts. A block's
// sums stay below 2^31, and no float comes near overflow or underflow, so this undoes it exactly.
PYKLS_INLINE f32v true_lanes(int type, f32v lanes) {
    static const float UNITS[] = {0x1p-8f,  0x1p-8f,  0x1p-8f,  0x1p-8f,
                                  0x1p-12f, 0x1p-12f, 0x1p-12f, 0x1p-12f};
    return type == PYKLS_Q4_0 ? f32v_mul(lanes, f32v_repeat(UNITS)) : lanes;
}

// For a batch, these types' levels are multiplied by d's 11-bit significand, and still fit 16 bits.
// Converting a lane's sum to a float then rounds just as its product with d would.
PYKLS_INLINE bool is_folded(int type) {
    return type == PYKLS_Q4_0 || type == PYKLS_Q4_1 || type == PYKLS_Q5_0;
}

PYKLS_INLINE chunk folded_chunk(int type, source block) {
    const i16v middle = u8v_shuffle(i16v_from_f32(HALF_FLOAT(block, 0)), i16v_set1(0x0201));
    const i16v significand = i16v_srl(i16v_or(middle, i16v_set1(0x8000)), 5);
    const chunk levels =
        type == PYKLS_Q4_0 ? biased_bytes(nibbles(BYTES_16(block, 2)), 8) : flat_chunk(type, block);
    return (chunk){i16v_mul(levels.evens, significand), i16v_mul(levels.odds, significand)};
}

// The power of two that is left of d. The second term is rounded away, unless it is NaN.
PYKLS_INLINE f32v folded_d(f32v d) {
    const i16v power = i16v_and(i16v_from_f32(d), i16v_from_f32(f32v_set1(-INFINITY)));
    return f32v_fma(f32v_mul(d, f32v_set1(0x1p-40f)), f32v_from_bits(i32v_from_i16(power)),
                    f32v_set1(0x1p-10f));
}

// The levels of a k-quant's i-th chunk.
PYKLS_INLINE chunk k_levels(int type, source block, int i) {
    switch (type) {
    case PYKLS_Q2_K:
        return biased_bytes(bits_of(BYTES_32(block, 16 + i / 4 * 32), i % 4 * 2, 2, 0), 0);
    case PYKLS_Q3_K:
        return biased_bytes(i16v_or(bits_of(BYTES_32(block, 32 + i / 4 * 32), i % 4 * 2, 2, 0),
                                    bits_of(BYTES_32(block, 0), i, 1, 2)),
                            4);
    case PYKLS_Q4_K: {
        const int at = 16 + i / 2 * 32;
        const i16v bytes = BYTES_32(block, at), four = i16v_set1(15);
        if (i % 2) {
            return (chunk){i16v_srl(BYTES_32(block, at - 1), 12), i16v_srl(bytes, 12)};
        }
        const i16v odds = i < 6 ? BYTES_32(block, at + 1) : i16v_srl(bytes, 8); // within the block
        return (chunk){i16v_and(bytes, four), i16v_and(odds, four)};
    }
    case PYKLS_Q5_K:
        return biased_bytes(i16v_or(bits_of(BYTES_32(block, 48 + i / 2 * 32), i % 2 * 4, 4, 0),
                                    bits_of(BYTES_32(block, 16), i, 1, 4)),
                            0);
    case PYKLS_Q6_K: {
        const i16v low = bits_of(BYTES_32(block, i / 4 * 64 + i % 2 * 32), i / 2 % 2 * 4, 4, 0);
        const i16v high = bits_of(BYTES_32(block, 128 + i / 4 * 32), i % 4 * 2, 2, 4);
        return biased_bytes(i16v_or(low, high), 32);
    }
    case PYKLS_IQ4_XS:
        return looked_up(PYKLS_KVALUES_IQ4NL, nibbles(BYTES_16(block, 8 + 16 * i)));
    default:
        return grid_levels(type, block, i);
    }
}

// In each half, the eight scales of Q4_K or Q5_K as bytes, and then the eight mins.
PYKLS_INLINE i16v scales_mins_k4(source block) {
    static const uint8_t low_at[] = {4, 5, 6, 7, 12, 13, 14, 15, 8, 9, 10, 11, NIL, NIL, NIL, NIL};
    static const uint8_t low_bits[] = {63, 63, 63, 63, 15, 15, 15, 15, 63, 63, 63, 63, 0, 0, 0, 0};
    static const uint8_t top_at[] = {NIL, NIL, NIL, NIL, 4, 5, 6,  7,
                                     NIL, NIL, NIL, NIL, 8, 9, 10, 11};
    static const uint8_t last_at[] = {NIL, NIL, NIL, NIL, NIL, NIL, NIL, NIL,
                                      NIL, NIL, NIL, NIL, 12,  13,  14,  15};
    const i16v bytes = BYTES_16(block, 0);
    const i16v low = i16v_and(u8v_shuffle(bytes, TABLE_16(low_at)), TABLE_16(low_bits));
    const i16v top = bits_of(u8v_shuffle(bytes, TABLE_16(top_at)), 6, 2, 4);
    return i16v_or(i16v_or(low, top), bits_of(u8v_shuffle(bytes, TABLE_16(last_at)), 4, 4, 0));
}

// Products with powers of two shift each lane by a count of its own.
PYKLS_INLINE i16v scales_iq4_xs(source block) {
    static const uint8_t low_at[] = {4, NIL, 4, NIL, 5, NIL, 5, NIL,
                                     6, NIL, 6, NIL, 7, NIL, 7, NIL};
    static const int16_t low_up[] = {16, 1, 16, 1, 16, 1, 16, 1};
    static const int16_t high_up[] = {1 << 14, 1 << 12, 1 << 10, 1 << 8, 64, 16, 4, 1};
    const i16v bytes = BYTES_16(block, 0);
    const i16v low = i16v_mul(u8v_shuffle(bytes, TABLE_16(low_at)), TABLE_16(low_up));
    const i16v high = i16v_mul(u8v_shuffle(bytes, i16v_set1(0x0302)), TABLE_16(high_up));
    return i16v_sub(i16v_or(i16v_and(i16v_srl(low, 4), i16v_set1(15)),
                            i16v_and(i16v_srl(high, 10), i16v_set1(48))),
                    i16v_set1(32));
}

// What k_chunk takes its scales from. But for Q4_K and Q5_K, lane i of each half is the scale of
// that half of chunk i.
PYKLS_INLINE i16v k_scales(int type, source block) {
    if (type == PYKLS_Q4_K || type == PYKLS_Q5_K) {
        return scales_mins_k4(block);
    }
    if (type == PYKLS_IQ4_XS) {
        return scales_iq4_xs(block);
    }
    chunk scales;
    if (type == PYKLS_Q3_K) {
        // Its block ends 14 bytes after the scales begin.
        static const uint8_t low_at[] = {2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 4, 5, 6, 7, 8, 9};
        static const uint8_t high_at[] = {10, 11, 12, 13, 10, 11, 12, 13,
                                          10, 11, 12, 13, 10, 11, 12, 13};
        static const int16_t low_up[] = {16, 16, 16, 16, 1, 1, 1, 1};
        static const int16_t high_up[] = {64, 64, 16, 16, 4, 4, 1, 1};
        const i16v bytes = BYTES_16(block, 94);
        const i16v low = i16v_mul(u8v_shuffle(bytes, TABLE_16(low_at)), TABLE_16(low_up));
        const i16v high = i16v_mul(u8v_shuffle(bytes, TABLE_16(high_at)), TABLE_16(high_up));
        scales = biased_bytes(i16v_or(bits_of(low, 4, 4, 0), bits_of(high, 6, 2, 4)), 32);
    } else if (type == PYKLS_Q2_K) {
        scales = biased_bytes(bits_of(BYTES_16(block, 0), 0, 4, 0), 0);
    } else {
        scales = signed_bytes(BYTES_16(block, has_grid(type) ? offsetof(grid_block, scales) : 192));
    }
    return i16v_join(scales.evens, scales.odds);
}

PYKLS_INLINE chunk k_chunk(int type, source block, i16v scales, int i) {
    const bool are_bytes = type == PYKLS_Q4_K || type == PYKLS_Q5_K;
    const i16v scale =
        u8v_shuffle(scales, i16v_set1(are_bytes ? NIL << 8 | i : 0x0100 + 0x0202 * i));
    const chunk levels = k_levels(type, block, i);
    return (chunk){i16v_mul(levels.evens, scale), i16v_mul(levels.odds, scale)};
}

PYKLS_INLINE f32v d_of(int type, source block, int64_t d_at) {
    if (type != PYKLS_MXFP4 && !has_grid(type)) {
        return HALF_FLOAT(block, d_at);
    }
    float each[VECTOR_ROWS];
    PYKLS_UNROLLED(row, VECTOR_ROWS) {
        const uint8_t *own = block.at + row * block.next;
        each[row] = type == PYKLS_MXFP4 ? mxfp4_d(*own) : pykls_grid_d(type, own);
    }
    return f32v_spread(each);
}

// The first or the second eight of 16 bytes.
PYKLS_INLINE f32v bytes_as_floats(i16v bytes, int eighth) {
    static const uint32_t homes[] = {0x80808000, 0x80808001, 0x80808002, 0x80808003,
                                     0x80808004, 0x80808005, 0x80808006, 0x80808007,
                                     0x80808008, 0x80808009, 0x8080800a, 0x8080800b,
                                     0x8080800c, 0x8080800d, 0x8080800e, 0x8080800f};
    return f32v_from_i32(i32v_from_i16(u8v_shuffle(bytes, i16v_repeat(homes + 8 * eighth))));
}

// Vectors of offsets in a block of a k-quant.
PYKLS_INLINE int k_offset_count(int type) {
    return type == PYKLS_Q2_K ? 2 : type == PYKLS_Q4_K || type == PYKLS_Q5_K;
}

PYKLS_INLINE f32v k_offsets(int type, source block, i16v scales, int i) {
    const bool is_q2 = type == PYKLS_Q2_K;
    const f32v mins = is_q2 ? bytes_as_floats(bits_of(BYTES_16(block, 0), 4, 4, 0), i)
                            : bytes_as_floats(scales, 1);
    return f32v_mul(f32v_mul(HALF_FLOAT(block, is_q2 ? 82 : 2), f32v_set1(-1)), mins);
}

#endif
