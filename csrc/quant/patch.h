// A tile laid out so that all its groups can try a grid at once.
//
// Lane l holds group l. When there are only eight groups, lane 8 + l holds more of group l.

#ifndef PYKLS_PATCH_H
#define PYKLS_PATCH_H

#include <math.h>

#include "levels.h"

enum { LANES = PYKLS_MAX_GROUPS, HALF_LANES = LANES / 2, ROWS = PYKLS_TILE / LANES };

#define EACH_LANE PYKLS_FOR(l, LANES)

typedef struct {
    const pykls_layout *layout;
    int groups;
    float weights[ROWS][LANES], costs[ROWS][LANES];
    float least[LANES], greatest[LANES]; // of each group's weights
} patch;

// In each group, a weight is step * level - offset.
typedef struct {
    float step[LANES], offset[LANES];
} grid;

typedef struct {
    grid grid;
    float error[LANES];
} fit;

PYKLS_INLINE void transpose(const float *restrict values, int groups, float *restrict rows) {
    if (groups == LANES) {
        for (int i = 0; i < ROWS; i++) {
            EACH_LANE rows[i * LANES + l] = values[l * ROWS + i];
        }
        return;
    }
    for (int i = 0; i < 2 * ROWS; i++) {
        for (int l = 0; l < HALF_LANES; l++) {
            rows[i * HALF_LANES + l] = values[l * 2 * ROWS + i];
        }
    }
}

PYKLS_INLINE void lay_out(patch *p, const pykls_layout *layout, const float *weights,
                          const float *costs) {
    p->layout = layout;
    p->groups = PYKLS_TILE / layout->group_length;
    transpose(weights, p->groups, (float *)p->weights);
    transpose(costs, p->groups, (float *)p->costs);
    float least[LANES], greatest[LANES];
    EACH_LANE least[l] = greatest[l] = p->weights[0][l];
    for (int i = 1; i < ROWS; i++) {
        EACH_LANE least[l] = pykls_min(least[l], p->weights[i][l]);
        EACH_LANE greatest[l] = pykls_max(greatest[l], p->weights[i][l]);
    }
    const int twin = p->groups % LANES;
    EACH_LANE p->least[l] = pykls_min(least[l], least[l ^ twin]);
    EACH_LANE p->greatest[l] = pykls_max(greatest[l], greatest[l ^ twin]);
}

PYKLS_INLINE void clear_fit(fit *f) {
    EACH_LANE {
        f->grid.step[l] = f->grid.offset[l] = 0;
        f->error[l] = INFINITY;
    }
}

// Nearly all of the time goes here. `is_nonlinear` is a constant, and so is whether `levels` is
// NULL.
PYKLS_INLINE void quantize(const patch *restrict p, const grid *restrict g, bool is_nonlinear,
                           float *restrict errors, int32_t *restrict levels) {
    const float lowest = (float)p->layout->lowest, highest = (float)p->layout->highest;
    EACH_LANE {
        const float step = g->step[l], offset = g->offset[l], inverse = inverse_of(step);
        float error = 0;
        PYKLS_UNROLLED(i, ROWS) {
            const float shifted = p->weights[i][l] + offset;
            const float level = is_nonlinear ? nearest_nonlinear(shifted * inverse)
                                             : nearest_integer(shifted * inverse, lowest, highest);
            const float miss = step * level - shifted;
            error += p->costs[i][l] * miss * miss;
            if (levels) {
                levels[i * LANES + l] = (int32_t)level;
            }
        }
        errors[l] = error;
    }
}

// Each group keeps this grid if it is the best so far.
PYKLS_INLINE void try_grid(const patch *p, const grid *g, bool is_nonlinear, fit *best) {
    float errors[LANES];
    quantize(p, g, is_nonlinear, errors, NULL);
    if (p->groups < LANES) {
        PYKLS_FOR(l, HALF_LANES) errors[l] = errors[HALF_LANES + l] += errors[l];
    }
    EACH_LANE {
        const bool better = errors[l] < best->error[l];
        best->grid.step[l] = better ? g->step[l] : best->grid.step[l];
        best->grid.offset[l] = better ? g->offset[l] : best->grid.offset[l];
        best->error[l] = better ? errors[l] : best->error[l];
    }
}

PYKLS_INLINE void write_levels(const patch *p, const grid *g, bool is_nonlinear,
                               int8_t *restrict out) {
    float unused[LANES];
    int32_t rows[PYKLS_TILE];
    quantize(p, g, is_nonlinear, unused, rows);
    if (p->groups == LANES) {
        for (int i = 0; i < ROWS; i++) {
            EACH_LANE out[l * ROWS + i] = (int8_t)rows[i * LANES + l];
        }
        return;
    }
    for (int i = 0; i < 2 * ROWS; i++) {
        for (int l = 0; l < HALF_LANES; l++) {
            out[l * 2 * ROWS + i] = (int8_t)rows[i * HALF_LANES + l];
        }
    }
}

#endif
