// One pass over a vector's rows of weights. It either multiplies them with a few tokens as it goes,
// or unpacks them for the tiles.

#ifndef PYKLS_SIMD_ROWS_H
#define PYKLS_SIMD_ROWS_H

#include "simd_blocks.h"
#include "simd_tiles.h"

// A core keeps memory busy only with several pages on their way.
enum { DIRECT_TOKENS = 4, PREFETCH_AHEAD = 8192 };

// Where the v-th vector of rows lies among a tile's, which take turns.
PYKLS_INLINE pykls_unpacked unpacked_vector(uint8_t *tile, int64_t length, int64_t v) {
    float *scales = (float *)(tile + 2 * length * TILE_ROWS);
    float *offsets = scales + PYKLS_GROUPS(length, 32) * TILE_ROWS;
    int32_t *pairings = (int32_t *)(offsets + PYKLS_GROUPS(length, 16) * TILE_ROWS);
    return (pykls_unpacked){(int16_t *)tile + v * 2 * LANES, scales + v * VECTOR_ROWS,
                            offsets + v * LANES, pairings + v * LANES};
}

// The first lane of each row, `stride` floats apart.
PYKLS_INLINE void store_firsts(float *to, int64_t stride, f32v value) {
    float all[LANES];
    f32v_store(all, value);
    PYKLS_UNROLLED(row, VECTOR_ROWS) {
        to[row * stride] = all[row * PYKLS_WIDTH];
    }
}

PYKLS_INLINE void prefetch_block(source block, int offset) {
    PYKLS_UNROLLED(row, VECTOR_ROWS) {
        // With two rows at once, what comes next lies a row further on.
        const int64_t ahead = PREFETCH_AHEAD + (row + VECTOR_ROWS - 1) * block.next + offset;
        prefetch((uintptr_t)block.at + (uintptr_t)ahead);
    }
}

PYKLS_INLINE int64_t block_length(int type) {
    return is_k_quant(type) ? PYKLS_TILE : PYKLS_FLAT_BLOCK;
}

PYKLS_INLINE bool has_flat_offsets(int type) {
    return type == PYKLS_Q4_1 || type == PYKLS_Q5_1;
}

// What a pass over a row carries from block to block.
typedef struct {
    source block;
    int64_t number, blocks, type_size, d_at;
    const int16_t *codes[DIRECT_TOKENS];
    f32v lanes[DIRECT_TOKENS];
    pykls_unpacked to;
    // This block's and the next one's. A load would have to wait for stores that are fresh.
    grid_block (*grids)[VECTOR_ROWS];
} row_pass;

PYKLS_INLINE void write_offsets(int type, const row_pass *row, i16v scales) {
    if (has_flat_offsets(type)) {
        const int64_t lane = row->number % PYKLS_WIDTH;
        store_firsts(row->to.offsets + (row->number - lane) * TILE_ROWS + lane, PYKLS_WIDTH,
                     HALF_FLOAT(row->block, 2));
    }
    const int count = k_offset_count(type);
    PYKLS_UNROLLED(i, count) {
        const int64_t group = (row->number * count + i) * PYKLS_WIDTH;
        f32v_store(row->to.offsets + group * TILE_ROWS, k_offsets(type, row->block, scales, i));
    }
}

PYKLS_INLINE void read_block(int type, int tokens, row_pass *row) {
    const source block = row->block;
    const int64_t start = row->number * block_length(type);
    const int chunks = (int)block_length(type) / PYKLS_CHUNK;
    int16_t *integers = row->to.integers + start * TILE_ROWS;
    const grid_block *own = row->grids[row->number % 2];
    const source from = has_grid(type) ? (source){(const uint8_t *)own, sizeof *own} : block;
    const bool is_last = row->number + 1 == row->blocks;
    const source following = {block.at + (is_last ? 0 : row->type_size), block.next};
    const i16v scales = is_k_quant(type) ? k_scales(type, from) : i16v_set1(0);
    const bool folds = !tokens && is_folded(type);
    dotv dots[DIRECT_TOKENS];
    PYKLS_UNROLLED(i, chunks) {
        const chunk part = chunks > 1 ? k_chunk(type, from, scales, i)
                           : folds    ? folded_chunk(type, block)
                                      : flat_chunk(type, block);
        const int at = i * PYKLS_CHUNK;
        if (has_grid(type)) {
            read_grid(type, following, i, row->grids[(row->number + 1) % 2]);
        }
        if (chunks > 1 && i % 2 == 0) {
            prefetch_block(block, at);
        }
        PYKLS_UNROLLED(token, tokens) {
            const int16_t *codes = row->codes[token] + at;
            const i16v evens = i16v_repeat(codes);
            const dotv half =
                i ? dotv_add(dots[token], part.evens, evens) : dotv_of(part.evens, evens);
            dots[token] = dotv_add(half, part.odds, i16v_repeat(codes + CODES));
            PYKLS_PIN(dots[token]);
        }
        if (!tokens) {
            i16v_store(integers + at * TILE_ROWS, part.evens);
            i16v_store(integers + (at + CODES) * TILE_ROWS, part.odds);
        }
    }
    const f32v d = d_of(type, block, row->d_at);
    PYKLS_UNROLLED(token, tokens) {
        row->lanes[token] = mul_add(row->lanes[token], f32v_from_i32(dotv_lanes(dots[token])), d);
        row->codes[token] += block_length(type);
    }
    if (!tokens) {
        store_firsts(row->to.scales + row->number * TILE_ROWS, 1, folds ? folded_d(d) : d);
    }
    if (!tokens && is_k_quant(type) && row->to.pairings) {
        i32v_store(row->to.pairings + row->number * TILE_ROWS * PYKLS_WIDTH,
                   pairing_of(integers, false));
    }
    write_offsets(type, row, scales);
    row->block.at += row->type_size;
    row->number++;
}

// With tokens, gives each one's lanes but for the offsets. With none, unpacks the integers and
// scales. Either way it writes the offsets.
PYKLS_INLINE void read_blocks(int type, int tokens, const pykls_step *step, source block,
                              const pykls_activations *in, pykls_unpacked to, f32v *out) {
    const int64_t length = step->src[0].ne[0], blocks = length / block_length(type);
    grid_block grids[2][VECTOR_ROWS];
    const int grid_chunks = has_grid(type) ? PYKLS_TILE / PYKLS_CHUNK : 0;
    PYKLS_NOT_UNROLLED
    for (int i = 0; i < grid_chunks; i++) {
        read_grid(type, block, i, grids[0]);
    }
    row_pass row = {.block = block,
                    .blocks = blocks,
                    .grids = grids,
                    .type_size = step->layout.type_size,
                    .to = to};
    row.d_at = is_k_quant(type) ? step->layout.d_at : 0;
    PYKLS_UNROLLED(token, tokens) {
        row.lanes[token] = f32v_set1(0);
        row.codes[token] = in[token].codes;
    }
    if (has_flat_offsets(type)) {
        f32v_store(to.offsets + (PYKLS_GROUPS(length, 32) - PYKLS_WIDTH) * TILE_ROWS, f32v_set1(0));
    }
    // With one token, a block of Q4_0 is so little work that the loop's own would count.
    while (type == PYKLS_Q4_0 && tokens == 1 && row.number + 4 <= blocks) {
        prefetch_block(row.block, 0);
        read_block(type, tokens, &row);
        read_block(type, tokens, &row);
        prefetch_block(row.block, 0);
        read_block(type, tokens, &row);
        read_block(type, tokens, &row);
    }
    while (row.number < blocks) {
        if (!is_k_quant(type)) {
            prefetch_block(row.block, 0);
        }
        read_block(type, tokens, &row);
    }
    PYKLS_UNROLLED(token, tokens) {
        out[token] = true_lanes(type, row.lanes[token]);
    }
}

typedef void (*block_reader)(const pykls_step *step, source block, const pykls_activations *in,
                             pykls_unpacked to, f32v *out);

#define READER(type, tokens)                                                                       \
    static void read_##type##_##tokens(const pykls_step *step, source block,                       \
                                       const pykls_activations *in, pykls_unpacked to,             \
                                       f32v *out) {                                                \
        read_blocks(PYKLS_##type, tokens, step, block, in, to, out);                               \
    }
// Readers for two to four tokens take long to compile, so only the commonest types have them.
// clang-format off
#define EACH_TYPE(COMMON, RARE)                                                                    \
    COMMON(Q4_0) COMMON(Q8_0) COMMON(Q4_K) COMMON(Q5_K) COMMON(Q6_K) COMMON(IQ4_XS) COMMON(MXFP4)  \
    COMMON(IQ4_NL) RARE(Q4_1) RARE(Q5_0) RARE(Q5_1) RARE(Q2_K) RARE(Q3_K) RARE(IQ1_S) RARE(IQ1_M)    \
    RARE(IQ2_XXS) RARE(IQ2_XS) RARE(IQ2_S) RARE(IQ3_XXS) RARE(IQ3_S)
// clang-format on
#define TWO_READERS(type) READER(type, 0) READER(type, 1)
#define ALL_READERS(type) TWO_READERS(type) READER(type, 2) READER(type, 3) READER(type, 4)
#define TWO_NAMES(type) [PYKLS_##type] = {read_##type##_0, read_##type##_1},
#define ALL_NAMES(type)                                                                            \
    [PYKLS_##type] = {read_##type##_0, read_##type##_1, read_##type##_2, read_##type##_3,          \
                      read_##type##_4},

EACH_TYPE(ALL_READERS, TWO_READERS)

// NULL if there is none.
static block_reader reader_of(int32_t type, int64_t tokens) {
    static const block_reader TABLE[][DIRECT_TOKENS + 1] = {EACH_TYPE(ALL_NAMES, TWO_NAMES)};
    const bool is_listed = (size_t)type < sizeof TABLE / sizeof *TABLE && tokens <= DIRECT_TOKENS;
    return is_listed ? TABLE[type][tokens] : NULL;
}

PYKLS_INLINE void unpack_floats_as(int type, source rows, int64_t length, float *to) {
    for (int64_t i = 0; i < length; i += PYKLS_WIDTH) {
        f32v_store(to + i * TILE_ROWS, gather_floats(type, rows, i));
    }
}

#endif
