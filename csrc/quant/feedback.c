// Rounds a group of columns so that each makes up for the errors of those before it.
//
// Every grid that is tried is one that the file can hold, and is judged by the error that is left
// after this feedback. Lanes are rows, which share nothing but the factor.

#include <math.h>

#include "../pykls.h"
#include "fp16.h"
#include "levels.h"

enum { LANES = 64, LONGEST_GROUP = 32 };

#define EACH_LANE PYKLS_FOR(l, LANES)

// A power-of-two d may leave a block's widest group this much short of the step that spans it.
#define SQUEEZE 1.15f
#define OFFSET_SPACING 0.2f // of a flat type, in steps
#define POW2_OFFSET_SPACING 0.35f

// The grids that are tried, around the one that just spans a group.
typedef struct {
    int smaller_steps, larger_steps, offsets_each_way;
    float spacing; // of a flat type's steps, as a share; a k-quant's lie d apart
} reach;

static reach reach_of(const pykls_layout *layout, bool pow2) {
    if (pow2 && pykls_is_flat(layout)) {
        return (reach){2, 0, layout->has_mins ? 5 : 0, 0};
    }
    switch (layout->type) {
    case PYKLS_Q4_0:
        return (reach){16, 9, 0, 0.015f};
    case PYKLS_Q4_1:
        return (reach){9, 3, 3, 0.02f};
    case PYKLS_Q5_0:
        return (reach){13, 10, 0, 0.009f};
    case PYKLS_Q5_1:
        return (reach){7, 4, 3, 0.011f};
    case PYKLS_IQ4_NL:
        return (reach){12, 11, 0, 0.015f};
    case PYKLS_IQ4_XS:
        return (reach){5, 4, 0, 0};
    case PYKLS_Q2_K:
        return (reach){5, 1, 3, 0};
    case PYKLS_Q3_K:
        return (reach){10, 4, 0, 0};
    case PYKLS_Q4_K:
        return (reach){8, 3, 3, 0};
    case PYKLS_Q5_K:
        return (reach){5, 5, 2, 0};
    default:
        return (reach){7, 12, 0, 0};
    }
}

// Some rows of a group.
typedef struct {
    const pykls_layout *layout;
    float carry[LONGEST_GROUP][LONGEST_GROUP]; // how much of a later column's error a column takes
    float costs[LONGEST_GROUP];
    float weights[LONGEST_GROUP][LANES];
    float least[LANES], greatest[LANES], d[LANES], dmin[LANES];
} strip;

typedef struct {
    float step[LANES], offset[LANES], cost[LANES];
} trial;

PYKLS_INLINE float as_half(float value) {
    const float held = pykls_min(pykls_max(value, -PYKLS_FP16_MAX), PYKLS_FP16_MAX);
    return pykls_fp16_to_fp32(pykls_fp32_to_fp16(held));
}

// The magnitude of the least step of this sign whose levels reach every weight.
PYKLS_INLINE float spanning_step(const pykls_layout *layout, float least, float greatest,
                                 float sign) {
    const float lowest = (float)layout->lowest, highest = (float)layout->highest;
    if (layout->has_mins) {
        return (greatest - least) / highest;
    }
    return pykls_max(greatest / (sign > 0 ? highest : -lowest),
                     least / (sign > 0 ? lowest : -highest));
}

// Sets the trial's cost. Columns go from the last to the first.
PYKLS_INLINE void run_trial(const strip *restrict s, bool is_nonlinear, trial *restrict t,
                            float (*restrict levels)[LANES]) {
    const int length = s->layout->group_length;
    const float lowest = (float)s->layout->lowest, highest = (float)s->layout->highest;
    float errors[LONGEST_GROUP][LANES], per_step[LANES];
    EACH_LANE per_step[l] = inverse_of(t->step[l]);
    EACH_LANE t->cost[l] = 0;
    for (int column = length - 1; column >= 0; column--) {
        float wanted[LANES], level[LANES];
        EACH_LANE wanted[l] = s->weights[column][l];
        for (int done = length - 1; done > column; done--) {
            EACH_LANE wanted[l] += s->carry[column][done] * errors[done][l];
        }
        EACH_LANE {
            const float place = (wanted[l] + t->offset[l]) * per_step[l];
            level[l] =
                is_nonlinear ? nearest_nonlinear(place) : nearest_integer(place, lowest, highest);
        }
        EACH_LANE {
            const float rounded = t->step[l] * level[l] - t->offset[l], miss = wanted[l] - rounded;
            t->cost[l] += s->costs[column] * miss * miss;
            errors[column][l] = s->weights[column][l] - rounded;
            levels[column][l] = level[l];
        }
    }
}

// The index-th of consecutive integers in [0, most] around `wanted`.
PYKLS_INLINE float nearby(float wanted, int below, int above, float most, int index) {
    return nearest_integer(wanted - (float)below, 0, most - (float)(below + above)) + (float)index;
}

PYKLS_INLINE void set_steps(const strip *s, reach r, bool pow2, float sign, int index, trial *t) {
    const pykls_layout *layout = s->layout;
    const float most = (float)(sign > 0 ? layout->highest_scale : -layout->lowest_scale);
    float spans[LANES];
    EACH_LANE spans[l] = spanning_step(layout, s->least[l], s->greatest[l], sign);
    if (!pykls_is_flat(layout)) {
        EACH_LANE t->step[l] = s->d[l] * nearby(spans[l] * inverse_of(s->d[l]), r.smaller_steps,
                                                r.larger_steps, most, index);
    } else if (pow2) {
        EACH_LANE t->step[l] = pykls_power_above(spans[l] / (float)(1 << index));
    } else {
        const float share = 1 + r.spacing * (float)(index - r.smaller_steps);
        EACH_LANE t->step[l] = as_half(share * spans[l]);
    }
    EACH_LANE t->step[l] *= sign;
}

PYKLS_INLINE void set_offsets(const strip *s, reach r, bool pow2, int index, trial *t) {
    const pykls_layout *layout = s->layout;
    const int way = r.offsets_each_way;
    float centred[LANES];
    EACH_LANE centred[l] =
        0.5f * (t->step[l] * (float)layout->highest - s->least[l] - s->greatest[l]);
    if (!layout->has_mins) {
        EACH_LANE t->offset[l] = 0;
    } else if (pykls_is_flat(layout)) {
        const float shift = (pow2 ? POW2_OFFSET_SPACING : OFFSET_SPACING) * (float)(index - way);
        EACH_LANE t->offset[l] = as_half(centred[l] + shift * t->step[l]);
    } else {
        EACH_LANE t->offset[l] = s->dmin[l] * nearby(centred[l] * inverse_of(s->dmin[l]), way, way,
                                                     (float)layout->highest_scale, index);
    }
}

PYKLS_INLINE void search(const strip *s, bool pow2, bool is_nonlinear, trial *best,
                         float (*levels)[LANES]) {
    const reach r = reach_of(s->layout, pow2);
    EACH_LANE best->step[l] = best->offset[l] = 0;
    EACH_LANE best->cost[l] = INFINITY;
    for (int turn = 0; turn < (s->layout->has_mins ? 1 : 2); turn++) {
        for (int i = 0; i <= r.smaller_steps + r.larger_steps; i++) {
            trial t;
            set_steps(s, r, pow2, turn ? -1.0f : 1.0f, i, &t);
            for (int j = 0; j <= 2 * r.offsets_each_way; j++) {
                set_offsets(s, r, pow2, j, &t);
                run_trial(s, is_nonlinear, &t, levels);
                EACH_LANE {
                    const bool is_better = t.cost[l] < best->cost[l];
                    best->step[l] = is_better ? t.step[l] : best->step[l];
                    best->offset[l] = is_better ? t.offset[l] : best->offset[l];
                    best->cost[l] = is_better ? t.cost[l] : best->cost[l];
                }
            }
        }
    }
    run_trial(s, is_nonlinear, best, levels);
}

// A k-quant's offsets share one sign, so none of its grids starts above zero.
PYKLS_INLINE float highest_start(const pykls_layout *layout) {
    return pykls_is_flat(layout) ? INFINITY : 0;
}

PYKLS_INLINE void load_rows(const pykls_group *group, int64_t first, size_t count, strip *s) {
    EACH_LANE s->least[l] = highest_start(s->layout);
    EACH_LANE s->greatest[l] = -INFINITY;
    for (int column = 0; column < s->layout->group_length; column++) {
        memcpy(s->weights[column], group->weights + column * group->rows + first,
               count * sizeof(float));
        EACH_LANE s->least[l] = pykls_min(s->least[l], s->weights[column][l]);
        EACH_LANE s->greatest[l] = pykls_max(s->greatest[l], s->weights[column][l]);
    }
    memcpy(s->d, group->d + first, count * sizeof(float));
    memcpy(s->dmin, group->dmin + first, count * sizeof(float));
}

PYKLS_INLINE void round_group(const pykls_group *group) {
    strip s = {.layout = pykls_written_layout_of(group->type)};
    const int length = s.layout->group_length;
    for (int column = 0; column < length; column++) {
        const float pivot = group->factor[column * length + column];
        s.costs[column] = pivot * pivot;
        for (int done = column + 1; done < length; done++) {
            s.carry[column][done] = group->factor[done * length + column] / pivot;
        }
    }
    for (int64_t first = 0; first < group->rows; first += LANES) {
        const int count = (int)(group->rows - first < LANES ? group->rows - first : LANES);
        float levels[LONGEST_GROUP][LANES];
        trial best;
        load_rows(group, first, (size_t)count, &s);
        if (s.layout->is_nonlinear) {
            search(&s, group->pow2, true, &best, levels);
        } else {
            search(&s, group->pow2, false, &best, levels);
        }
        memcpy(group->steps + first, best.step, (size_t)count * sizeof(float));
        memcpy(group->offsets + first, best.offset, (size_t)count * sizeof(float));
        for (int column = 0; column < length; column++) {
            const int64_t at = column * group->rows + first;
            for (int l = 0; l < count; l++) {
                group->levels[at + l] = (int8_t)levels[column][l];
                group->weights[at + l] = best.step[l] * levels[column][l] - best.offset[l];
            }
        }
    }
}

PYKLS_AVX2 static void round_group_avx2(const pykls_group *group) {
    round_group(group);
}

PYKLS_AVX512 static void round_group_avx512(const pykls_group *group) {
    round_group(group);
}

void pykls_round_group(const pykls_group *group) {
    if (pykls_isa_current() == PYKLS_ISA_AVX512_VNNI) {
        round_group_avx512(group);
    } else if (PYKLS_USES_AVX2()) {
        round_group_avx2(group);
    } else {
        round_group(group);
    }
}

int32_t pykls_group_length(int32_t type) {
    const pykls_layout *layout = pykls_written_layout_of(type);
    return layout ? layout->group_length : 0;
}

static float block_scale(float needed, bool pow2) {
    // Rounded to zero, it would lose the whole block.
    const float held = needed > 0 ? pykls_max(needed, PYKLS_FP16_TRUE_MIN) : 0;
    return pow2 ? pykls_power_above(held / SQUEEZE) : as_half(held);
}

void pykls_choose_block_scales(int32_t type, bool pow2, const float *weights, int64_t blocks,
                               float *d, float *dmin) {
    const pykls_layout *layout = pykls_written_layout_of(type);
    for (int64_t block = 0; block < blocks; block++) {
        float widest = 0, deepest = 0;
        for (int start = 0; start < PYKLS_TILE; start += layout->group_length) {
            float least = 0, greatest = 0;
            for (int i = 0; i < layout->group_length; i++) {
                least = pykls_min(least, weights[block * PYKLS_TILE + start + i]);
                greatest = pykls_max(greatest, weights[block * PYKLS_TILE + start + i]);
            }
            widest = pykls_max(widest, pykls_min(spanning_step(layout, least, greatest, 1),
                                                 spanning_step(layout, least, greatest, -1)));
            deepest = pykls_max(deepest, -least);
        }
        d[block] = block_scale(widest / (float)layout->highest_scale, pow2);
        dmin[block] = block_scale(layout->has_mins * deepest / (float)layout->highest_scale, pow2);
    }
}

void pykls_pack_levels(int32_t type, int64_t count, const int8_t *levels, const float *steps,
                       const float *offsets, const float *d, const float *dmin, void *output) {
    const pykls_layout *layout = pykls_written_layout_of(type);
    const bool flat = pykls_is_flat(layout);
    for (int64_t start = 0; start < count; start += PYKLS_TILE) {
        const int length = (int)(count - start < PYKLS_TILE ? count - start : PYKLS_TILE);
        const int64_t block = start / layout->blck_size;
        pykls_tile tile = {0};
        memcpy(tile.levels, levels + start, (size_t)length);
        for (int i = 0; i < length / layout->group_length; i++) {
            const int64_t group = start / layout->group_length + i;
            tile.d[i] = flat ? steps[group] : d[block];
            tile.dmin[i] = flat ? offsets[group] : dmin[block];
            tile.scales[i] = (int8_t)pykls_round(steps[group] * inverse_of(tile.d[i]));
            tile.mins[i] = (int8_t)pykls_round(offsets[group] * inverse_of(tile.dmin[i]));
        }
        pykls_pack(layout, &tile, length, (uint8_t *)output + block * layout->type_size);
    }
}
