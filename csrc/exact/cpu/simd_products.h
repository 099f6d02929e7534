// Products with a panel of weights: row by row for a token or two, and in tiles for a batch.

#ifndef PYKLS_SIMD_PRODUCTS_H
#define PYKLS_SIMD_PRODUCTS_H

#include "simd_blocks.h"

enum { TILE_ROWS = 2, TILE_TOKENS = 4, FETCH_AHEAD = 2048 };

PYKLS_INLINE int64_t at_most(int64_t value, int64_t most) {
    return value < most ? value : most;
}

PYKLS_INLINE floats add_product(floats sum, floats a, floats b) {
    return floats_add(sum, floats_multiply(a, b));
}

PYKLS_INLINE ints chunk_dot(chunk weights, const int16_t *codes) {
    return ints_add(ints_of_pairs(weights.evens, words_load(codes)),
                    ints_of_pairs(weights.odds, words_load(codes + 16)));
}

PYKLS_INLINE floats add_offsets(floats lanes, const pykls_layout *layout, const float *offsets,
                                pykls_activations in, int64_t length) {
    const bool by_16 = layout->group_length == 16;
    const float *sums = by_16 ? in.sums16 : in.sums32;
    floats total = floats_of(0);
    for (int64_t i = 0; i < (by_16 ? length / 16 : length / 32); i += PYKLS_WIDTH) {
        total = add_product(total, floats_load(offsets + i), floats_load(sums + i));
    }
    return floats_add(lanes, total);
}

// With `codes`, returns the row's lanes but for its offsets. Without, unpacks it.
PYKLS_INLINE floats read_row(int type, const pykls_step *step, int64_t row, const int16_t *codes,
                             bool has_codes, pykls_unpacked to) {
    const int64_t length = step->in[0].count[0], chunks = is_k_quant(type) ? 8 : 1;
    const int64_t block_bytes = step->layout.block_bytes, d_at = step->layout.d_at;
    const int64_t blocks = length / (chunks * PYKLS_CHUNK);
    const uint8_t *block = pykls_at(&step->in[0], row, 0, 0);
    floats lanes = floats_of(0);
    if (type == PYKLS_Q4_1 || type == PYKLS_Q5_1) {
        floats_store(to.offsets + PYKLS_GROUPS(length, 32) - PYKLS_WIDTH, lanes);
    }
    for (int64_t number = 0; number < blocks; number++, block += block_bytes) {
        const words scales = is_k_quant(type) ? k_scales(type, block) : words_of(0);
        ints sum = ints_zero();
        PYKLS_UNROLLED(i, chunks) {
            const chunk part =
                is_k_quant(type) ? k_chunk(type, block, scales, i) : flat_chunk(type, block);
            const int64_t at = (number * chunks + i) * PYKLS_CHUNK;
            if (i % 2 == 0) {
                fetch_early((uintptr_t)block + FETCH_AHEAD + 32 * (unsigned)i);
            }
            if (has_codes) {
                sum = ints_add(sum, chunk_dot(part, codes + at));
            } else {
                words_store(to.integers + at, part.evens);
                words_store(to.integers + at + 16, part.odds);
            }
        }
        const floats d = floats_of_half(block + d_at);
        if (has_codes) {
            lanes = add_product(lanes, floats_of_ints(sum), d);
        } else {
            float copies[PYKLS_WIDTH];
            floats_store(copies, d);
            to.scales[number] = copies[0];
        }
        write_offsets(type, block, number, to.offsets);
    }
    return lanes;
}

static inline void store_first(float *out, floats results, int64_t count) {
    float all[PYKLS_WIDTH];
    if (count >= PYKLS_WIDTH) {
        floats_store(out, results);
    } else {
        floats_store(all, results);
        memcpy(out, all, (size_t)count * sizeof *out);
    }
}

PYKLS_INLINE void multiply_token(int type, const pykls_step *step, int64_t first, int64_t end,
                                 int64_t token, uint8_t *scratch) {
    const int64_t length = step->in[0].count[0];
    const pykls_activations in = pykls_activations_at(pykls_row(&step->in[1], token), length);
    const pykls_unpacked to = pykls_unpacked_at(scratch, 0, length);
    float *out = (float *)pykls_row(&step->out, token);
    for (int64_t row = first; row < end; row += PYKLS_WIDTH) {
        floats lanes[PYKLS_WIDTH];
        for (int i = 0; i < PYKLS_WIDTH; i++) {
            lanes[i] = read_row(type, step, at_most(row + i, end - 1), in.codes, true, to);
            if (step->layout.has_mins) {
                lanes[i] = add_offsets(lanes[i], &step->layout, to.offsets, in, length);
            }
        }
        store_first(out + row, floats_multiply(floats_of_sums(lanes), floats_of(*in.unit)),
                    end - row);
    }
}

#define FOR_TILE(token, row) PYKLS_UNROLLED(token, TILE_TOKENS) PYKLS_UNROLLED(row, TILE_ROWS)

static inline void flat_tile(const pykls_unpacked *rows, const pykls_activations *in,
                             int64_t length, floats *lanes) {
    floats sums[TILE_TOKENS][TILE_ROWS];
    FOR_TILE(token, row) {
        sums[token][row] = floats_of(0);
    }
    for (int64_t at = 0, block = 0; at < length; at += PYKLS_CHUNK, block++) {
        PYKLS_UNROLLED(row, TILE_ROWS) {
            const int16_t *integers = rows[row].integers + at;
            const chunk part = {words_load(integers), words_load(integers + 16)};
            const floats d = floats_of(rows[row].scales[block]);
            PYKLS_UNROLLED(token, TILE_TOKENS) {
                const floats sum = floats_of_ints(chunk_dot(part, in[token].codes + at));
                sums[token][row] = add_product(sums[token][row], sum, d);
            }
        }
    }
    FOR_TILE(token, row) {
        lanes[token * TILE_ROWS + row] = sums[token][row];
    }
}

static inline void k_tile(const pykls_unpacked *rows, const pykls_activations *in, int64_t length,
                          floats *lanes) {
    FOR_TILE(token, row) {
        lanes[token * TILE_ROWS + row] = floats_of(0);
    }
    for (int64_t start = 0, block = 0; start < length; start += PYKLS_TILE, block++) {
        ints sums[TILE_TOKENS][TILE_ROWS];
        FOR_TILE(token, row) {
            sums[token][row] = ints_zero();
        }
        NOT_UNROLLED
        for (int64_t at = start; at < start + PYKLS_TILE; at += 16) {
            FOR_TILE(token, row) {
                const words weights = words_load(rows[row].integers + at);
                const ints pairs = ints_of_pairs(weights, words_load(in[token].codes + at));
                sums[token][row] = ints_add(sums[token][row], pairs);
            }
        }
        FOR_TILE(token, row) {
            floats *sum = &lanes[token * TILE_ROWS + row];
            *sum = add_product(*sum, floats_of_ints(sums[token][row]),
                               floats_of(rows[row].scales[block]));
        }
    }
}

// A tile that overhangs repeats the last token, and the panel has repeated its last row.
static void multiply_tokens(const pykls_step *step, int64_t first, int64_t count, int64_t token,
                            uint8_t *scratch) {
    const pykls_layout *layout = &step->layout;
    const int64_t length = step->in[0].count[0], last_token = pykls_rows(&step->out) - 1;
    pykls_activations in[TILE_TOKENS];
    float results[PYKLS_PANEL / TILE_ROWS][TILE_TOKENS][TILE_ROWS];
    for (int i = 0; i < TILE_TOKENS; i++) {
        in[i] =
            pykls_activations_at(pykls_row(&step->in[1], at_most(token + i, last_token)), length);
    }
    for (int64_t row = 0; row < count; row += TILE_ROWS) {
        const pykls_unpacked rows[] = {pykls_unpacked_at(scratch, row, length),
                                       pykls_unpacked_at(scratch, row + 1, length)};
        floats lanes[PYKLS_WIDTH];
        if (pykls_is_flat(layout)) {
            flat_tile(rows, in, length, lanes);
        } else {
            k_tile(rows, in, length, lanes);
        }
        for (int i = 0; layout->has_mins && i < PYKLS_WIDTH; i++) {
            lanes[i] = add_offsets(lanes[i], layout, rows[i % TILE_ROWS].offsets, in[i / TILE_ROWS],
                                   length);
        }
        floats_store(&results[row / TILE_ROWS][0][0], floats_of_sums(lanes));
    }
    for (int i = 0; i < TILE_TOKENS && token + i <= last_token; i++) {
        float *out = (float *)pykls_row(&step->out, token + i) + first;
        const float unit = *in[i].unit;
        for (int64_t row = 0; row < count; row++) {
            out[row] = results[row / TILE_ROWS][i][row % TILE_ROWS] * unit;
        }
    }
}

PYKLS_INLINE void multiply_quantized(int type, const pykls_step *step, int64_t first, int64_t end,
                                     uint8_t *scratch) {
    const int64_t tokens = pykls_rows(&step->out), length = step->in[0].count[0];
    // A last token or two are not worth a tile.
    const int64_t tiled = tokens % TILE_TOKENS > 2 ? tokens : tokens - tokens % TILE_TOKENS;
    for (int64_t row = 0; tiled && row < PYKLS_PANEL; row++) {
        const pykls_unpacked to = pykls_unpacked_at(scratch, row, length);
        read_row(type, step, at_most(first + row, end - 1), NULL, false, to);
    }
    for (int64_t token = 0; token < tiled; token += TILE_TOKENS) {
        multiply_tokens(step, first, end - first, token, scratch);
    }
    for (int64_t token = tiled; token < tokens; token++) {
        multiply_token(type, step, first, end, token, scratch);
    }
}

// Lane i is the dot product with the i-th of eight rows.
PYKLS_INLINE floats float_dots(int type, const uint8_t *const *rows, const float *in,
                               int64_t length) {
    floats lanes[PYKLS_WIDTH];
    PYKLS_UNROLLED(row, PYKLS_WIDTH) {
        lanes[row] = floats_of(0);
    }
    for (int64_t i = 0; i < length; i += PYKLS_WIDTH) {
        const floats part = floats_load(in + i);
        PYKLS_UNROLLED(row, PYKLS_WIDTH) {
            const floats weights = type == PYKLS_F32   ? floats_load((const float *)rows[row] + i)
                                   : type == PYKLS_F16 ? floats_of_halves(rows[row] + 2 * i)
                                                       : floats_of_bfloats(rows[row] + 2 * i);
            lanes[row] = add_product(lanes[row], weights, part);
        }
    }
    return floats_of_sums(lanes);
}

PYKLS_INLINE void multiply_floats(int type, const pykls_step *step, int64_t first, int64_t end) {
    for (int64_t token = 0; token < pykls_rows(&step->out); token++) {
        const float *in = (const float *)pykls_row(&step->in[1], token);
        float *out = (float *)pykls_row(&step->out, token);
        for (int64_t row = first; row < end; row += PYKLS_WIDTH) {
            const uint8_t *rows[PYKLS_WIDTH];
            for (int i = 0; i < PYKLS_WIDTH; i++) {
                rows[i] = pykls_at(&step->in[0], at_most(row + i, end - 1), 0, 0);
            }
            store_first(out + row, float_dots(type, rows, in, step->in[0].count[0]), end - row);
        }
    }
}

#define FLOAT_CASE(type)                                                                           \
    case type:                                                                                     \
        multiply_floats(type, step, first, end);                                                   \
        break
#define QUANTIZED_CASE(type)                                                                       \
    case type:                                                                                     \
        multiply_quantized(type, step, first, end, scratch);                                       \
        break

static void multiply_panel(const pykls_step *step, int64_t panel, uint8_t *scratch) {
    const int64_t first = panel * PYKLS_PANEL,
                  end = at_most(first + PYKLS_PANEL, step->out.count[0]);
    switch (step->in[0].type) {
        FLOAT_CASE(PYKLS_F32);
        FLOAT_CASE(PYKLS_F16);
        FLOAT_CASE(PYKLS_BF16);
        QUANTIZED_CASE(PYKLS_Q4_0);
        QUANTIZED_CASE(PYKLS_Q4_1);
        QUANTIZED_CASE(PYKLS_Q5_0);
        QUANTIZED_CASE(PYKLS_Q5_1);
        QUANTIZED_CASE(PYKLS_Q8_0);
        QUANTIZED_CASE(PYKLS_IQ4_NL);
        QUANTIZED_CASE(PYKLS_Q2_K);
        QUANTIZED_CASE(PYKLS_Q3_K);
        QUANTIZED_CASE(PYKLS_Q4_K);
        QUANTIZED_CASE(PYKLS_Q5_K);
        QUANTIZED_CASE(PYKLS_Q6_K);
    }
}

#endif
