// Matmuls: straight from the weights for a few tokens, and in tiles for a batch.

#ifndef PYKLS_SIMD_MUL_MAT_H
#define PYKLS_SIMD_MUL_MAT_H

#include "simd_rows.h"

// Rows beyond the matrix repeat its last.
PYKLS_INLINE source source_of(const pykls_step *step, int64_t row) {
    const pykls_view *weights = &step->src[0];
    const int64_t last = step->dst.ne[0] - 1;
    return (source){pykls_at(weights, min_i64(row, last), 0, 0), row < last ? weights->nb[1] : 0};
}

PYKLS_INLINE void store_results(const pykls_step *step, float *out, int64_t row, f32v results) {
    if (row + LANES <= step->dst.ne[0]) {
        f32v_store(out + row, results);
    } else {
        float all[LANES];
        f32v_store(all, results);
        memcpy(out + row, all, (size_t)(step->dst.ne[0] - row) * sizeof *out);
    }
}

// The groups that have an offset, padded to whole lanes.
PYKLS_INLINE int64_t offset_count(const pykls_step *step) {
    const int64_t length = step->src[0].ne[0];
    return !step->layout.has_mins            ? 0
           : step->layout.group_length == 16 ? PYKLS_GROUPS(length, 16)
                                             : PYKLS_GROUPS(length, 32);
}

PYKLS_INLINE const float *group_sums(const pykls_step *step, pykls_activations in) {
    return step->layout.group_length == 16 ? in.sums16 : in.sums32;
}

// ---- A few tokens. ----

static void mul_mat_vec_q(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch) {
    const int64_t length = step->src[0].ne[0], tokens = pykls_nrows(&step->dst);
    const int64_t offsets = offset_count(step);
    const block_reader read = reader_of(step->src[0].type, tokens);
    const pykls_unpacked to = unpacked_vector(scratch, length, 0);
    pykls_activations in[DIRECT_TOKENS];
    float *out[DIRECT_TOKENS];
    for (int token = 0; token < tokens; token++) {
        in[token] = pykls_activations_at(pykls_row(&step->src[1], token), length);
        out[token] = (float *)pykls_row(&step->dst, token);
    }
    for (int64_t row = first; row < end; row += LANES) {
        f32v lanes[DIRECT_TOKENS][PYKLS_WIDTH];
        for (int v = 0; v < PYKLS_WIDTH; v++) {
            f32v found[DIRECT_TOKENS];
            read(step, source_of(step, row + v * VECTOR_ROWS), in, to, found);
            for (int token = 0; token < tokens; token++) {
                const float *sums = group_sums(step, in[token]);
                f32v total = f32v_set1(0);
                for (int64_t i = 0; i < offsets; i += PYKLS_WIDTH) {
                    total = mul_add(total, f32v_load(to.offsets + i * TILE_ROWS),
                                    f32v_repeat(sums + i));
                }
                lanes[token][v] = f32v_add(found[token], total);
            }
        }
        for (int token = 0; token < tokens; token++) {
            const f32v unit = f32v_set1(*in[token].unit);
            store_results(step, out[token], row, f32v_mul(f32v_hsums(lanes[token]), unit));
        }
    }
}

static void mul_mat_vec_f(const pykls_step *step, int64_t first, int64_t end) {
    const int32_t type = step->src[0].type;
    const int64_t length = step->src[0].ne[0];
    for (int64_t row = first; row < end; row += LANES) {
        source rows[PYKLS_WIDTH];
        for (int v = 0; v < PYKLS_WIDTH; v++) {
            rows[v] = source_of(step, row + v * VECTOR_ROWS);
        }
        for (int64_t token = 0; token < pykls_nrows(&step->dst); token++) {
            const float *in = (const float *)pykls_row(&step->src[1], token);
            const f32v results = type == PYKLS_F32   ? vec_dots_float(PYKLS_F32, rows, in, length)
                                 : type == PYKLS_F16 ? vec_dots_float(PYKLS_F16, rows, in, length)
                                                     : vec_dots_float(PYKLS_BF16, rows, in, length);
            store_results(step, (float *)pykls_row(&step->dst, token), row, results);
        }
    }
}

// ---- A batch. ----

// Rows of weights that lie unpacked in the scratch memory, tile after tile.
typedef struct {
    const pykls_step *step;
    const tile_kernels *kernels;
    uint8_t *scratch;
    pykls_unpacked parts; // of the first tile
    int64_t first, tiles, tile_bytes;
    int64_t slice;                          // of a row's length, which a tile takes at a time
    uintptr_t ahead, ahead_end, ahead_step; // the next group's weights, to prefetch bit by bit
} row_group;

static void unpack_group(const row_group *group) {
    const pykls_step *step = group->step;
    const int32_t type = step->src[0].type;
    const int64_t length = step->src[0].ne[0];
    for (int64_t index = 0; index < group->tiles * TILE_VECTORS; index++) {
        const source rows = source_of(step, group->first + index * VECTOR_ROWS);
        uint8_t *tile = group->scratch + index / TILE_VECTORS * group->tile_bytes;
        float *floats = (float *)tile + index % TILE_VECTORS * LANES;
        if (type == PYKLS_F32) {
            unpack_floats_as(PYKLS_F32, rows, length, floats);
        } else if (type == PYKLS_F16) {
            unpack_floats_as(PYKLS_F16, rows, length, floats);
        } else if (type == PYKLS_BF16) {
            unpack_floats_as(PYKLS_BF16, rows, length, floats);
        } else {
            pykls_unpacked to = unpacked_vector(tile, length, index % TILE_VECTORS);
            to.pairings = index % TILE_VECTORS < group->kernels->paired ? to.pairings : NULL;
            reader_of(type, 0)(step, rows, NULL, to, NULL);
        }
    }
}

static void prefetch_some(row_group *group) {
    const uintptr_t end = group->ahead + group->ahead_step;
    for (; group->ahead < end && group->ahead < group->ahead_end;
         group->ahead += PYKLS_CACHE_LINE) {
        prefetch(group->ahead);
    }
}

// The results of one token with the tiles from `tile` on, as many as fill a vector.
PYKLS_INLINE f32v finish(const row_group *group, tile_lanes *lanes, int64_t tile, int token,
                         const float *sums, int64_t offsets) {
    f32v totals[PYKLS_WIDTH];
    PYKLS_UNROLLED(v, PYKLS_WIDTH) {
        totals[v] = f32v_set1(0);
    }
    const int64_t tile_floats = group->tile_bytes / (int64_t)sizeof(float);
    const float *first = group->parts.offsets + tile * tile_floats;
    for (int64_t i = 0; i < offsets; i += PYKLS_WIDTH) {
        const f32v part = f32v_repeat(sums + i);
        PYKLS_UNROLLED(v, PYKLS_WIDTH) {
            const float *own = first + v / TILE_VECTORS * tile_floats + v % TILE_VECTORS * LANES;
            totals[v] = mul_add(totals[v], f32v_load(own + i * TILE_ROWS), part);
        }
    }
    PYKLS_UNROLLED(v, PYKLS_WIDTH) {
        const f32v own = f32v_load(lanes[tile + v / TILE_VECTORS][token][v % TILE_VECTORS]);
        totals[v] = f32v_add(totals[v], own);
    }
    return f32v_hsums(totals);
}

static void pair_up_tokens(const tile_operands *of, int64_t tokens, int32_t *to) {
    for (int64_t at = of->start; at < of->end; at += PYKLS_TILE) {
        for (int token = 0; token < tokens; token++, to += PYKLS_WIDTH) {
            int32_t rows[LANES];
            i32v_store(rows, pairing_of((const int16_t *)of->in[token] + at, true));
            memcpy(to, rows, PYKLS_WIDTH * sizeof *to);
        }
    }
}

// The first group of rows finds the tokens' pairings, and leaves them to the others.
static void mul_mat_tiles(row_group *group, bool is_first, int64_t first_token, int64_t tokens) {
    const pykls_step *step = group->step;
    const int64_t length = step->src[0].ne[0];
    const bool is_float = pykls_is_float(step->src[0].type);
    const int64_t offsets = is_float ? 0 : offset_count(step);
    tile_operands of;
    const float *sums[TILE_TOKENS];
    float units[TILE_TOKENS], *out[TILE_TOKENS];
    for (int token = 0; token < tokens; token++) {
        uint8_t *in = pykls_row(&step->src[1], first_token + token);
        of.in[token] = in;
        sums[token] = is_float ? NULL : group_sums(step, pykls_activations_at(in, length));
        units[token] = is_float ? 1 : *pykls_activations_at(in, length).unit;
        out[token] = (float *)pykls_row(&step->dst, first_token + token);
    }
    int32_t *const pairings = (int32_t *)(group->scratch + pykls_group_bytes(&step->src[0]));
    _Alignas(PYKLS_CACHE_LINE) tile_lanes lanes[PYKLS_MAX_GROUP_ROWS / TILE_ROWS];
    for (of.start = 0; of.start < length; of.start = of.end) {
        of.end = min_i64(of.start + group->slice, length);
        const int64_t before = (first_token * length + tokens * of.start) / PYKLS_CHUNK;
        of.token_pairings = pairings + (group->kernels->paired ? before : 0);
        if (is_first && group->kernels->paired) {
            pair_up_tokens(&of, tokens, pairings + before);
        }
        for (int64_t tile = 0; tile < group->tiles; tile++) {
            prefetch_some(group);
            of.weights = group->scratch + tile * group->tile_bytes;
            of.scales = (const float *)((uint8_t *)group->parts.scales + tile * group->tile_bytes);
            of.pairings = group->parts.pairings + tile * group->tile_bytes / 4;
            group->kernels->of_tokens[tokens](&of, lanes[tile]);
        }
    }
    for (int64_t tile = 0; tile < group->tiles; tile += LANES / TILE_ROWS) {
        for (int token = 0; token < tokens; token++) {
            const f32v results = finish(group, lanes, tile, token, sums[token], offsets);
            store_results(step, out[token], group->first + tile * TILE_ROWS,
                          f32v_mul(results, f32v_set1(units[token])));
        }
    }
}

static void mul_mat_batch(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch) {
    const pykls_view *weights = &step->src[0];
    const tile_kernels *kernels = pykls_is_float(weights->type)  ? &float_tiles
                                  : is_folded(weights->type)     ? &fused_tiles
                                  : pykls_is_flat(&step->layout) ? &flat_tiles
                                  : PAIRING_PAYS                 ? &paired_tiles
                                                                 : &k_tiles;
    const int64_t tokens = pykls_nrows(&step->dst),
                  passes = (tokens + kernels->tokens - 1) / kernels->tokens;
    const int64_t most = tokens <= PYKLS_SMALL_BATCH ? PYKLS_PANEL : pykls_group_rows(weights);
    row_group group = {.step = step, .kernels = kernels, .scratch = scratch};
    group.parts = unpacked_vector(scratch, weights->ne[0], 0);
    group.slice = SLICE_BYTES / (pykls_is_float(weights->type) ? 4 : 2);
    const int64_t slices = (weights->ne[0] + group.slice - 1) / group.slice;
    group.tile_bytes = TILE_ROWS * pykls_unpacked_row_bytes(weights);
    group.ahead_step = (uintptr_t)(TILE_ROWS * weights->nb[1] / (passes * slices) + 1);
    for (int64_t row = first; row < end; row += most) {
        const int64_t rows = min_i64(most, end - row);
        group.first = row;
        group.tiles = (rows + LANES - 1) / LANES * (LANES / TILE_ROWS);
        group.ahead = (uintptr_t)pykls_at(weights, row + rows, 0, 0);
        group.ahead_end = group.ahead + (uintptr_t)(rows * weights->nb[1]);
        unpack_group(&group);
        // Passes of even size, since one of a token or two would wait for its loads.
        for (int64_t pass = 0; pass < passes; pass++) {
            const int64_t token = tokens * pass / passes;
            mul_mat_tiles(&group, row == first, token, tokens * (pass + 1) / passes - token);
        }
    }
}

static void mul_mat(const pykls_step *step, int64_t first_panel, int64_t end_panel,
                    uint8_t *scratch) {
    const int64_t first = first_panel * PYKLS_PANEL, tokens = pykls_nrows(&step->dst);
    const int64_t end = min_i64(end_panel * PYKLS_PANEL, step->dst.ne[0]);
    const bool is_float = pykls_is_float(step->src[0].type);
    if (is_float && tokens <= DIRECT_TOKENS) {
        mul_mat_vec_f(step, first, end);
    } else if (!is_float && tokens && reader_of(step->src[0].type, tokens)) {
        mul_mat_vec_q(step, first, end, scratch);
    } else if (tokens) {
        mul_mat_batch(step, first, end, scratch);
    }
}

#endif
