// Takes a run of weights through the search a tile at a time, and measures what that costs.

#include <math.h>

#include "../cpu/simd.h"
#include "../pykls.h"
#include "fp16.h"
#include "search.h"

#define LARGEST_WEIGHT 1e9f // far past what any block can hold, and small enough to square
enum { SUM_LANES = 16 };

typedef struct {
    float values[PYKLS_TILE];
    const pykls_layout *layout; // NULL for a float type
    pykls_tile tile;
} decoded;

static bool is_readable(int32_t type) {
    return type == PYKLS_F32 || type == PYKLS_F16 || type == PYKLS_BF16 || pykls_layout_of(type);
}

static bool fills_blocks(int32_t type, int64_t count) {
    return !pykls_layout_of(type) || count % pykls_layout_of(type)->blck_size == 0;
}

PYKLS_INLINE size_t byte_at(const pykls_layout *layout, int64_t position) {
    return (size_t)(position / layout->blck_size * layout->type_size);
}

PYKLS_INLINE void dequantize(const pykls_layout *layout, const pykls_tile *restrict tile,
                             float *restrict values) {
    for (int i = 0; i < PYKLS_TILE; i++) {
        values[i] = tile->levels[i];
    }
    const int shift = layout->group_length == 32;
    for (int run = 0; run < PYKLS_TILE / 16; run++) {
        const int group = run >> shift;
        const float step = tile->d[group] * tile->scales[group];
        const float offset = tile->dmin[group] * tile->mins[group];
        PYKLS_FOR(i, 16) values[16 * run + i] = step * values[16 * run + i] - offset;
    }
}

// Pads with zeros. Fails on a weight that is not finite, or absurdly large.
PYKLS_INLINE bool decode(pykls_weights from, int64_t start, int count, decoded *to) {
    const uint8_t *restrict bytes = from.data;
    float *restrict values = to->values;
    to->layout = pykls_layout_of(from.type);
    if (to->layout) {
        pykls_unpack(to->layout, bytes + byte_at(to->layout, start), count, &to->tile);
        dequantize(to->layout, &to->tile, values);
    } else if (from.type == PYKLS_F32) {
        memcpy(values, bytes + 4 * start, (size_t)count * sizeof *values);
    } else if (from.type == PYKLS_F16) {
        for (int i = 0; i < count; i++) {
            values[i] = pykls_fp16_to_fp32(pykls_load_16(bytes + 2 * (start + i)));
        }
    } else {
        for (int i = 0; i < count; i++) {
            values[i] =
                pykls_fp32_from_bits((uint32_t)pykls_load_16(bytes + 2 * (start + i)) << 16);
        }
    }
    memset(values + count, 0, (size_t)(PYKLS_TILE - count) * sizeof *values);
    int usable = 0;
    for (int i = 0; i < PYKLS_TILE; i++) {
        usable += fabsf(values[i]) <= LARGEST_WEIGHT;
    }
    return usable == PYKLS_TILE;
}

PYKLS_INLINE float squared_distance(const float *a, const float *b) {
    float sums[SUM_LANES];
    PYKLS_FOR(l, SUM_LANES) {
        float sum = 0;
        PYKLS_UNROLLED(row, PYKLS_TILE / SUM_LANES) {
            const float difference = a[row * SUM_LANES + l] - b[row * SUM_LANES + l];
            sum += difference * difference;
        }
        sums[l] = sum;
    }
    float total = 0;
    PYKLS_UNROLLED(l, SUM_LANES) total += sums[l];
    return total;
}

// What rounding to this tile's grids is expected to have cost.
PYKLS_INLINE float expected_error(const decoded *from) {
    const pykls_layout *layout = from->layout;
    // A search beats plain rounding, by about this much.
    const float spacing = layout->is_nonlinear ? 13.3f : pykls_is_flat(layout) ? 1.0f : 0.92f;
    float sum = 0;
    for (int group = 0; group < PYKLS_TILE / layout->group_length; group++) {
        const float step = spacing * from->tile.d[group] * from->tile.scales[group];
        sum += step * step;
    }
    return sum * (float)layout->group_length / 12;
}

// Plain least squares shrinks the large weights, which matter most, so an error costs more the more
// deviations its weight lies from zero. Q5_K shrinks too little to need that, and an importance
// matrix knows better, except at two bits. Q6_K holds the output matrix, which is different: there
// the largest weights decide, and no matrix covers it.
PYKLS_INLINE void weigh(const pykls_requantize_job *job, int64_t start,
                        const float *restrict values, float energy, float *restrict costs) {
    const float quadratic = job->type == PYKLS_Q6_K ? 5 : 0;
    const bool is_fine = job->type == PYKLS_Q5_K || job->type == PYKLS_Q6_K;
    const float linear = job->type == PYKLS_Q2_K || !(is_fine || job->importance) ? 1 : 0;
    const float per_deviation = 1 / sqrtf(pykls_max(energy / PYKLS_TILE, 1e-30f));
    for (int i = 0; i < PYKLS_TILE; i++) {
        const float z = fabsf(values[i]) * per_deviation;
        costs[i] = 1 + linear * z + quadratic * z * z;
    }
    if (job->importance) {
        int64_t column = (job->first_column + start) % job->row_length;
        for (int block = 0; block < PYKLS_TILE; block += PYKLS_FLAT_BLOCK) {
            for (int i = 0; i < PYKLS_FLAT_BLOCK; i++) {
                costs[block + i] *= job->importance[column + i];
            }
            column = column + PYKLS_FLAT_BLOCK < job->row_length ? column + PYKLS_FLAT_BLOCK : 0;
        }
    }
}

PYKLS_INLINE pykls_status requantize(const pykls_requantize_job *job, pykls_squares *squares) {
    static const float ZEROS[PYKLS_TILE];
    const pykls_layout *layout = pykls_layout_of(job->type);
    decoded current, source;
    const decoded *wanted = job->source.data ? &source : &current;
    for (int64_t start = 0; start < job->count; start += PYKLS_TILE) {
        const int count = (int)(job->count - start < PYKLS_TILE ? job->count - start : PYKLS_TILE);
        if (!decode(job->current, start, count, &current)) {
            return PYKLS_BAD_WEIGHTS;
        }
        if (job->source.data && !decode(job->source, start, count, &source)) {
            return PYKLS_BAD_SOURCE;
        }
        float costs[PYKLS_TILE], result[PYKLS_TILE];
        pykls_tile tile;
        const float energy = squared_distance(wanted->values, ZEROS);
        weigh(job, start, wanted->values, energy, costs);
        const decoded *origin = wanted->layout == layout ? wanted : &current;
        const pykls_problem problem = {
            layout, wanted->values, costs, job->importance != NULL, origin->layout, &origin->tile};
        pykls_search(&problem, &tile);
        pykls_pack(layout, &tile, count, (uint8_t *)job->output + byte_at(layout, start));

        dequantize(layout, &tile, result);
        squares->weights += energy;
        squares->before += job->source.data ? squared_distance(current.values, source.values)
                                            : expected_error(&current);
        squares->after += squared_distance(result, wanted->values);
    }
    return PYKLS_OK;
}

PYKLS_AVX2 static pykls_status requantize_avx2(const pykls_requantize_job *job,
                                               pykls_squares *squares) {
    return requantize(job, squares);
}

pykls_status pykls_requantize(const pykls_requantize_job *job, pykls_squares *squares) {
    const bool has_types = pykls_layout_of(job->type) && pykls_layout_of(job->current.type) &&
                           (!job->source.data || is_readable(job->source.type));
    const bool has_blocks = fills_blocks(job->type, job->count) &&
                            fills_blocks(job->current.type, job->count) &&
                            (!job->source.data || fills_blocks(job->source.type, job->count));
    const bool has_rows = !job->importance || (job->row_length > 0 && job->first_column >= 0 &&
                                               job->row_length % PYKLS_FLAT_BLOCK == 0 &&
                                               job->first_column % PYKLS_FLAT_BLOCK == 0);
    if (!has_types || !has_blocks || !has_rows) {
        return PYKLS_BAD_ARGUMENT;
    }
    return PYKLS_USES_AVX2() ? requantize_avx2(job, squares) : requantize(job, squares);
}
