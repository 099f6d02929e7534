// Exact mode's operations, once for each instruction set.

#ifndef PYKLS_EXACT_KERNELS_H
#define PYKLS_EXACT_KERNELS_H

#include "../step.h"

// Runs the items from `first` up to `end`. Sets may number them differently, so one set must run
// the whole of a step. The scratch memory is aligned, and the thread's own.
typedef struct {
    void (*run)(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch);
} pykls_exact_kernels;

// A build has the portable ones, and those of its own architecture.
extern const pykls_exact_kernels pykls_exact_portable, pykls_exact_avx2, pykls_exact_avx_vnni,
    pykls_exact_avx512_vnni, pykls_exact_neon;

// A row of quantized weights as the integers, scales and offsets of docs/arithmetic.md.
typedef struct {
    int16_t *integers; // in the order of the activations' codes
    float *scales, *offsets;
    int32_t *pairings; // for k_tile in simd_tiles.h
} pykls_unpacked;

static inline int64_t pykls_unpacked_bytes(int64_t length) {
    return 2 * length + 4 * (2 * PYKLS_GROUPS(length, 32) + PYKLS_GROUPS(length, 16));
}

static inline pykls_unpacked pykls_unpacked_at(uint8_t *scratch, int64_t row, int64_t length) {
    int16_t *integers = (int16_t *)(scratch + row * pykls_unpacked_bytes(length));
    float *scales = (float *)(integers + length);
    return (pykls_unpacked){integers, scales, scales + PYKLS_GROUPS(length, 32), NULL};
}

enum {
    PYKLS_CACHE_LINE = 64,
    PYKLS_GROUP_BYTES = 256 << 10, // of unpacked weights, which should stay in the L2 cache
    PYKLS_MAX_GROUP_ROWS = 64,
    PYKLS_SMALL_BATCH = 32, // the most tokens for which a group is a single panel
    PYKLS_MAX_QUERIES = 24, // that share one pass over the keys and values
    PYKLS_CELL_BLOCK = 32,  // the cells that they take at a time
};

static inline int64_t pykls_unpacked_row_bytes(const pykls_view *weights) {
    return pykls_is_float(weights->type) ? 4 * weights->ne[0]
                                         : pykls_unpacked_bytes(weights->ne[0]);
}

// The rows of weights that are unpacked at a time: a whole number of panels.
static inline int64_t pykls_group_rows(const pykls_view *weights) {
    int64_t rows = PYKLS_MAX_GROUP_ROWS;
    while (rows > PYKLS_PANEL && rows * pykls_unpacked_row_bytes(weights) > PYKLS_GROUP_BYTES) {
        rows -= PYKLS_PANEL;
    }
    return rows;
}

static inline int64_t pykls_group_bytes(const pykls_view *weights) {
    return pykls_group_rows(weights) * pykls_unpacked_row_bytes(weights);
}

// The length of a list with an entry for each cell. The padding lets kernels work in whole blocks
// and look a block ahead, and keeps the lists out of each other's cache sets.
static inline int64_t pykls_cell_room(const pykls_step *step) {
    return (step->src[3].ne[0] / PYKLS_CELL_BLOCK + 3) * PYKLS_CELL_BLOCK;
}

static inline size_t pykls_scratch_bytes(const pykls_step *step) {
    if (step->op == PYKLS_MUL_MAT) {
        const int64_t pairings = pykls_nrows(&step->dst) * step->src[0].ne[0] / PYKLS_CHUNK;
        return (size_t)(pykls_group_bytes(&step->src[0]) + 4 * pairings);
    }
    if (step->op == PYKLS_FLASH_ATTN_EXT) {
        // Three lists of cells, a block of keys or values, and each query's scores and sums.
        const int64_t room = pykls_cell_room(step), keys = step->src[1].ne[0],
                      values = step->src[2].ne[0];
        const int64_t items = pykls_items(step);
        const int64_t queries = items < PYKLS_MAX_QUERIES ? items : PYKLS_MAX_QUERIES;
        return 4 *
               (size_t)(3 * room + PYKLS_CELL_BLOCK * (keys + values) + queries * (room + values));
    }
    return 0;
}

#endif
