// Rounding a fitted scale afterwards throws away what the fit gained. So every grid tried here is
// one that the file can hold, and each group keeps the best.

#include "search.h"

#include "../pykls.h"
#include "fp16.h"
#include "patch.h"

// Where to look for each group's grid.
typedef struct {
    float step[LANES];
    float middle[LANES]; // for types with mins
} aim;

// How far around the aim a k-quant's integers are tried.
typedef struct {
    int smaller_scales, larger_scales, mins_each_way;
    float squeeze; // half of d is tried too, if it leaves the widest group at most this much short
    bool both_signs;
} reach;

typedef struct {
    grid grid;
    float d, dmin, error;
} choice;

// An importance matrix makes a few weights of a group decide, so a lucky grid may lie further off.
static reach reach_of(int32_t type, bool has_imatrix) {
    switch (type) {
    case PYKLS_Q2_K:
        return has_imatrix ? (reach){4, 2, 3, 1.6f, false} : (reach){3, 1, 2, 1.4f, false};
    case PYKLS_Q3_K:
        return has_imatrix ? (reach){10, 12, 0, 1.3f, true} : (reach){5, 4, 0, 1.3f, false};
    case PYKLS_Q4_K:
        return has_imatrix ? (reach){7, 6, 4, 1.2f, false} : (reach){4, 2, 2, 1.2f, false};
    case PYKLS_Q5_K:
        return has_imatrix ? (reach){3, 5, 2, 1.15f, false} : (reach){2, 3, 1, 1.15f, true};
    default:
        return has_imatrix ? (reach){5, 24, 0, 1, false} : (reach){3, 16, 0, 1, false};
    }
}

static const reach NEAR_ORIGIN = {1, 1, 1, 1.1f, true};

PYKLS_INLINE float halved(float power) {
    return power > PYKLS_FP16_TRUE_MIN ? 0.5f * power : power;
}

// ---- Aims. ----

PYKLS_INLINE void aim_at_range(const patch *p, aim *a) {
    const pykls_layout *layout = p->layout;
    if (layout->has_mins) {
        // A k-quant's offsets share one sign, so none of its grids starts above zero.
        const float bound = pykls_is_flat(layout) ? INFINITY : 0;
        EACH_LANE {
            const float least = pykls_min(p->least[l], bound);
            const float greatest = p->greatest[l];
            a->step[l] = (greatest - least) / (float)layout->highest;
            a->middle[l] = 0.5f * (greatest + least);
        }
        return;
    }
    // There is one more level below zero than above it, and the sign gives it to the extreme
    // weight.
    EACH_LANE {
        const float extreme = p->greatest[l] > -p->least[l] ? p->greatest[l] : p->least[l];
        a->step[l] = extreme / (float)layout->lowest;
        a->middle[l] = 0;
    }
}

// Weights that were quantized before, or trained to be, lose least on nearly the same grid.
PYKLS_INLINE bool aim_at_origin(const patch *p, const pykls_layout *from, const pykls_tile *origin,
                                aim *a) {
    const pykls_layout *to = p->layout;
    if (from->is_nonlinear || from->has_mins > to->has_mins ||
        from->group_length < to->group_length ||
        from->highest - from->lowest > to->highest - to->lowest) {
        return false;
    }
    EACH_LANE {
        const int group = l % p->groups * to->group_length / from->group_length;
        const float step = origin->d[group] * origin->scales[group];
        const float offset = origin->dmin[group] * origin->mins[group];
        a->step[l] = to->has_mins ? fabsf(step) : step;
        a->middle[l] = 0.5f * step * (float)(from->lowest + from->highest) - offset;
    }
    return true;
}

// ---- Flat types: each group has a d of its own, and there is nothing to absorb its rounding. ----

PYKLS_INLINE void try_offsets(const patch *p, const aim *a, grid *g, int count, float spacing,
                              fit *best) {
    for (int i = 0; i < count; i++) {
        const float centre = 0.5f * ((float)p->layout->highest + spacing * (2 * i + 1 - count));
        for (int l = 0; l < HALF_LANES; l++) {
            const uint16_t stored = pykls_fp32_to_fp16_sat(g->step[l] * centre - a->middle[l]);
            g->offset[l] = g->offset[HALF_LANES + l] = pykls_fp16_to_fp32(stored);
        }
        try_grid(p, g, false, best);
    }
}

PYKLS_INLINE void search_flat(const patch *p, bool is_nonlinear, pykls_tile *tile) {
    const pykls_layout *layout = p->layout;
    aim a;
    grid g = {0};
    fit best;
    aim_at_range(p, &a);
    clear_fit(&best);
    EACH_LANE g.step[l] = pykls_power_above(fabsf(a.step[l]));
    const bool is_symmetric = layout->lowest == -layout->highest;
    EACH_LANE g.step[l] = a.step[l] < 0 && !is_symmetric ? -g.step[l] : g.step[l];
    for (int clips = 0; clips < 2; clips++) {
        if (layout->has_mins) {
            try_offsets(p, &a, &g, clips ? 3 : 4, clips ? 0.6f : 0.25f, &best);
        } else {
            try_grid(p, &g, is_nonlinear, &best);
        }
        if (is_nonlinear) {
            EACH_LANE g.step[l] = -g.step[l];
            try_grid(p, &g, is_nonlinear, &best);
            EACH_LANE g.step[l] = -g.step[l];
        }
        EACH_LANE g.step[l] = copysignf(halved(fabsf(g.step[l])), g.step[l]);
    }
    EACH_LANE {
        tile->d[l] = best.grid.step[l];
        tile->dmin[l] = best.grid.offset[l];
        tile->scales[l] = tile->mins[l] = 1;
    }
    write_levels(p, &best.grid, is_nonlinear, tile->levels);
}

// ---- K-quants: the groups' integers absorb the rounding of d and dmin. ----

// The first of `count` consecutive integers in [0, most], `before` of them below `wanted` if it
// can.
PYKLS_INLINE float window_start(float wanted, int before, int count, float most) {
    const float start = pykls_min(pykls_max(wanted - (float)before, 0), most + (float)(1 - count));
    return pykls_round(start);
}

PYKLS_INLINE float most_scale(const pykls_layout *layout, float step) {
    return (float)(step < 0 && !layout->has_mins ? -layout->lowest_scale : layout->highest_scale);
}

// The aim's steps and dmin have the same sign in a type with mins. `d` is a magnitude.
PYKLS_INLINE void try_integers(const patch *p, const aim *a, reach r, float d, float dmin,
                               fit *best) {
    const pykls_layout *layout = p->layout;
    const int scales = r.smaller_scales + 1 + r.larger_scales;
    const int mins = layout->has_mins ? 2 * r.mins_each_way + 1 : 1;
    const float centre = 0.5f * (float)layout->highest, most_min = (float)layout->highest_scale;
    const float per_d = inverse_of(d), per_dmin = inverse_of(dmin);
    float first[LANES];
    EACH_LANE first[l] = window_start(fabsf(a->step[l]) * per_d, r.smaller_scales, scales,
                                      most_scale(layout, a->step[l]));
    for (int i = 0; i < scales; i++) {
        grid g;
        EACH_LANE {
            g.step[l] = copysignf(d, a->step[l]) * (first[l] + (float)i);
            const float wanted = (g.step[l] * centre - a->middle[l]) * per_dmin;
            g.offset[l] = dmin * window_start(wanted, r.mins_each_way, mins, most_min);
        }
        for (int j = 0; j < mins; j++) {
            try_grid(p, &g, false, best);
            EACH_LANE g.offset[l] += dmin;
        }
    }
}

PYKLS_INLINE void mirror(aim *a) {
    EACH_LANE a->step[l] = -a->step[l];
}

PYKLS_INLINE int count_powers(float needed, reach r) {
    const float power = pykls_power_above(needed);
    return 1 + (halved(power) < power && needed < r.squeeze * halved(power));
}

PYKLS_INLINE void try_powers(const patch *p, aim *a, reach r, float sign, choice *best) {
    const pykls_layout *layout = p->layout;
    float needed_d = 0, needed_dmin = 0;
    for (int l = 0; l < p->groups; l++) {
        needed_d = pykls_max(needed_d, fabsf(a->step[l]) / most_scale(layout, a->step[l]));
        const float offset = 0.5f * a->step[l] * (float)layout->highest - a->middle[l];
        needed_dmin = pykls_max(needed_dmin, sign * offset / (float)layout->highest_scale);
    }
    needed_dmin *= layout->has_mins;
    for (int i = 0; i < count_powers(needed_d, r); i++) {
        for (int j = 0; j < count_powers(needed_dmin, r); j++) {
            const float d = pykls_power_above(needed_d) / (float)(1 + i);
            const float dmin = sign * pykls_power_above(needed_dmin) / (float)(1 + j);
            fit found;
            clear_fit(&found);
            // Without mins, each group has a sign of its own. Mirroring twice restores the aim.
            const int signs = r.both_signs && !layout->has_mins ? 2 : 1;
            for (int turn = 0; turn < signs; turn++) {
                try_integers(p, a, r, d, dmin, &found);
                if (signs == 2) {
                    mirror(a);
                }
            }
            float error = 0;
            for (int l = 0; l < p->groups; l++) {
                error += found.error[l];
            }
            if (error < best->error) {
                *best = (choice){found.grid, sign * d, dmin, error};
            }
        }
    }
}

PYKLS_INLINE void search_k_quant(const patch *p, const pykls_problem *problem, pykls_tile *tile) {
    aim aims[2];
    const reach reaches[2] = {reach_of(p->layout->type, problem->has_imatrix), NEAR_ORIGIN};
    aim_at_range(p, &aims[0]);
    const int count = 1 + aim_at_origin(p, problem->origin_layout, problem->origin, &aims[1]);
    choice best = {.error = INFINITY};
    for (int i = 0; i < count; i++) {
        // A negative d and dmin count each grid from its top, which rounds the offsets another way.
        for (int turn = 0; turn <= (reaches[i].both_signs && p->layout->has_mins); turn++) {
            try_powers(p, &aims[i], reaches[i], turn ? -1.0f : 1.0f, &best);
            mirror(&aims[i]);
        }
    }
    EACH_LANE {
        tile->d[l] = best.d;
        tile->dmin[l] = best.dmin;
        tile->scales[l] = (int8_t)(best.grid.step[l] * inverse_of(best.d));
        tile->mins[l] = (int8_t)(best.grid.offset[l] * inverse_of(best.dmin));
    }
    write_levels(p, &best.grid, false, tile->levels);
}

PYKLS_INLINE void search(const pykls_problem *problem, pykls_tile *tile) {
    patch p;
    lay_out(&p, problem->layout, problem->weights, problem->costs);
    if (p.layout->is_nonlinear) {
        search_flat(&p, true, tile);
    } else if (pykls_is_flat(p.layout)) {
        search_flat(&p, false, tile);
    } else {
        search_k_quant(&p, problem, tile);
    }
}

PYKLS_AVX2 static void search_avx2(const pykls_problem *problem, pykls_tile *tile) {
    search(problem, tile);
}

void pykls_search(const pykls_problem *problem, pykls_tile *tile) {
    if (PYKLS_USES_AVX2()) {
        search_avx2(problem, tile);
    } else {
        search(problem, tile);
    }
}
