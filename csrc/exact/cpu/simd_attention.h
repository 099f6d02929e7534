// flash_attn_ref for several queries at once. The order of cells cannot matter, so those that all
// the queries see come first, a block at a time, and each query then has a few of its own.

#ifndef PYKLS_SIMD_ATTENTION_H
#define PYKLS_SIMD_ATTENTION_H

#include "../arithmetic/attention.h"
#include "simd_floats.h"

// Rows of the cache. The last one is repeated for two blocks more.
typedef struct {
    int32_t *rows;
    int64_t count;
} row_list;

typedef struct {
    attn_item item;
    float *scores; // which become weights
    int32_t *sums;
    int64_t sharers; // the queries from this one on that have its keys and values
    i16v largest;    // in each lane, of the values that all queries see
    float unit;
} query;

typedef struct {
    query queries[PYKLS_MAX_QUERIES];
    int64_t count;
    row_list common, own;
    int32_t *disputed; // cells that only some of the queries see
    int64_t disputed_count;
    int64_t block_cells;
    float *block; // of keys or values, widened once for all that share them
} query_batch;

// ---- Which cells. ----

static void pad(row_list *list) {
    for (int i = 0; i < 2 * PYKLS_CELL_BLOCK; i++) {
        list->rows[list->count + i] = list->count ? list->rows[list->count - 1] : 0;
    }
}

static void sort_cells(query_batch *batch) {
    const attn_item *first = &batch->queries[0].item;
    const int64_t cells = first->cells;
    uint16_t *seen_by = (uint16_t *)batch->own.rows, masks = 0;
    memset(seen_by, 0, (size_t)cells * sizeof *seen_by);
    for (int64_t index = 0; index < batch->count; index++) {
        const uint16_t *mask = batch->queries[index].item.mask;
        if (index == 0 || mask != batch->queries[index - 1].item.mask) {
            masks++;
            FOR_SHARE(cell, cells) {
                seen_by[cell] += mask[cell] != MASKED;
            }
        }
    }
    int64_t common = 0, disputed = 0;
    for (int64_t cell = 0; cell < cells; cell++) {
        if (seen_by[cell] == masks) {
            batch->common.rows[common++] = (int32_t)row_of(first, cell);
        } else if (seen_by[cell]) {
            batch->disputed[disputed++] = (int32_t)cell;
        }
    }
    batch->common.count = common;
    batch->disputed_count = disputed;
    pad(&batch->common);
}

static void list_own_cells(query_batch *batch, const attn_item *item) {
    int64_t count = 0;
    for (int64_t i = 0; i < batch->disputed_count; i++) {
        batch->own.rows[count] = (int32_t)row_of(item, batch->disputed[i]);
        count += item->mask[batch->disputed[i]] != MASKED;
    }
    batch->own.count = count;
    pad(&batch->own);
}

// The cells of one head lie far apart, so the processor does not foresee them. This fetches the one
// that lies a block of `count` cells ahead.
PYKLS_INLINE void prefetch_cell(const uint8_t *cache, int64_t stride, int64_t length,
                                const int32_t *row, int64_t count) {
    const uint8_t *ahead = cache + row[min_i64(count, PYKLS_CELL_BLOCK)] * stride;
    for (int64_t at = 0; at < 2 * length; at += PYKLS_CACHE_LINE) {
        prefetch(ahead + at);
    }
}

// ---- Scores. They are written in whole vectors. ----

PYKLS_INLINE source keys_at(const attn_item *item, const int32_t *rows, int64_t count) {
    PYKLS_UNROLLED(row, VECTOR_ROWS) {
        prefetch_cell(item->keys, item->key_stride, item->key_length, rows + row, count);
    }
    const int64_t apart = rows[VECTOR_ROWS - 1] - rows[0];
    return (source){item->keys + rows[0] * item->key_stride, apart * item->key_stride};
}

static void score_alone(const attn_item *item, const int32_t *rows, int64_t count, float *scores) {
    for (int64_t i = 0; i < count; i += LANES) {
        source keys[PYKLS_WIDTH];
        PYKLS_UNROLLED(v, PYKLS_WIDTH) {
            keys[v] = keys_at(item, rows + i + v * VECTOR_ROWS, count);
        }
        f32v_store(scores + i, vec_dots_float(PYKLS_F16, keys, item->query, item->key_length));
    }
}

// A sum that starts at its first term, and not at zero, can differ only in the sign of a zero. The
// exponential does not see that.
PYKLS_INLINE f32v score_widened(const float *keys, const float *query_row, int64_t length) {
    f32v lanes[PYKLS_WIDTH];
    PYKLS_UNROLLED(v, PYKLS_WIDTH) {
        lanes[v] = f32v_mul(f32v_load(keys + v * LANES), f32v_repeat(query_row));
    }
    for (int64_t at = PYKLS_WIDTH; at < length; at += PYKLS_WIDTH) {
        const f32v part = f32v_repeat(query_row + at);
        PYKLS_UNROLLED(v, PYKLS_WIDTH) {
            lanes[v] = mul_add(lanes[v], f32v_load(keys + (at + v) * LANES), part);
        }
    }
    return f32v_hsums(lanes);
}

static void score_together(const query *first, const int32_t *rows, int64_t start, int64_t count,
                           float *block) {
    const int64_t length = first->item.key_length;
    for (int64_t i = 0; i < count; i += LANES) {
        for (int v = 0; v < PYKLS_WIDTH; v++) {
            const source keys = keys_at(&first->item, rows + start + i + v * VECTOR_ROWS, count);
            for (int64_t at = 0; at < length; at += PYKLS_WIDTH) {
                f32v_store(block + i * length + (at + v) * LANES,
                           gather_floats(PYKLS_F16, keys, at));
            }
        }
    }
    for (const query *each = first; each < first + first->sharers; each++) {
        float *scores = each->scores + start;
        const float *query_row = each->item.query;
        for (int64_t i = 0; i < count; i += LANES) {
            f32v_store(scores + i, score_widened(block + i * length, query_row, length));
        }
    }
}

// pykls_exp_float of each score less the peak. Its steps wait for each other, so several vectors
// take each step together. The last block may run over, into scores that are set to the peak.
static void exponentiate(float *scores, int64_t count, float peak) {
    enum { VECTORS = 4 };
    const float factors[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    for (int i = 0; i < VECTORS * LANES; i++) {
        scores[count + i] = peak;
    }
    for (float *at = scores; at < scores + count; at += VECTORS * LANES) {
        f32v rest[VECTORS], twos[VECTORS], series[VECTORS];
        PYKLS_UNROLLED(v, VECTORS) {
            rest[v] = f32v_add(f32v_load(at + v * LANES), f32v_set1(-peak));
            rest[v] = f32v_max(rest[v], f32v_set1(-60));
            twos[v] = mul_add(f32v_set1(0x1.8p23f), rest[v], f32v_set1(1.44269504f));
            twos[v] = f32v_add(twos[v], f32v_set1(-0x1.8p23f));
            PYKLS_PIN(twos[v]);
        }
        PYKLS_UNROLLED(v, VECTORS) {
            rest[v] = mul_add(rest[v], twos[v], f32v_set1(-0.693359375f));
            rest[v] = mul_add(rest[v], twos[v], f32v_set1(2.12194440e-4f));
            series[v] = f32v_set1(1.0f / 720);
            PYKLS_PIN(rest[v]);
        }
        PYKLS_UNROLLED(order, 6) {
            PYKLS_UNROLLED(v, VECTORS) {
                series[v] = mul_add(f32v_set1(factors[order]), rest[v], series[v]);
                PYKLS_PIN(series[v]);
            }
        }
        PYKLS_UNROLLED(v, VECTORS) {
            const f32v bits = mul_add(f32v_set1(127 * 0x1p23f), twos[v], f32v_set1(0x1p23f));
            f32v_store(at + v * LANES, f32v_mul(series[v], f32v_from_bits(i32v_trunc(bits))));
        }
    }
}

// ---- Values. ----

PYKLS_INLINE i16v largest_values(i16v largest, const attn_item *item, const int32_t *rows,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i += VECTOR_ROWS) {
        const uint8_t *value = item->values + rows[i] * item->value_stride;
        const int64_t next = (rows[i + VECTOR_ROWS - 1] - rows[i]) * item->value_stride;
        PYKLS_UNROLLED(row, VECTOR_ROWS) {
            prefetch_cell(item->values, item->value_stride, item->value_length, rows + i + row,
                          count);
        }
        for (int64_t at = 0; at < item->value_length; at += 16) {
            largest =
                i16v_max(largest, i16v_and(i16v_gather(value + 2 * at, next), i16v_set1(0x7fff)));
        }
    }
    return largest;
}

PYKLS_INLINE int32_t largest_lane(i16v largest) {
    int16_t each[2 * LANES], result = 0;
    i16v_store(each, largest);
    PYKLS_FOR(i, 2 * LANES) {
        result = each[i] > result ? each[i] : result;
    }
    return result;
}

// For `vectors` vectors of the sums, from `at` on. The values are the widened block, if there is
// one.
PYKLS_INLINE void add_terms(int vectors, bool is_widened, const query *to, const float *weights,
                            const int32_t *rows, const float *block, int64_t count, int64_t at) {
    const attn_item *item = &to->item;
    i32v sums[PYKLS_WIDTH];
    PYKLS_UNROLLED(v, vectors) {
        sums[v] = i32v_load(to->sums + at + v * LANES);
    }
    for (int64_t i = 0; i < count; i++) {
        const f32v weight = f32v_set1(weights[i]);
        if (!is_widened) {
            prefetch_cell(item->values + 2 * at, item->value_stride, vectors * LANES, rows + i,
                          count);
        }
        f32v terms[PYKLS_WIDTH]; // all products first, as in flat_tile
        PYKLS_UNROLLED(v, vectors) {
            const int64_t place = at + v * LANES;
            const f32v value =
                is_widened ? f32v_load(block + i * item->value_length + place)
                           : f32v_load_f16(item->values + rows[i] * item->value_stride + 2 * place);
            terms[v] = f32v_mul(weight, value);
            PYKLS_PIN(terms[v]);
        }
        PYKLS_UNROLLED(v, vectors) {
            sums[v] = i32v_add(sums[v], i32v_trunc(terms[v]));
        }
    }
    PYKLS_UNROLLED(v, vectors) {
        i32v_store(to->sums + at + v * LANES, sums[v]);
    }
}

PYKLS_INLINE void add_values(bool is_widened, const query *to, const float *weights,
                             const int32_t *rows, const float *block, int64_t count) {
    int64_t at = 0;
    for (; at + 64 <= to->item.value_length; at += 64) {
        add_terms(64 / LANES, is_widened, to, weights, rows, block, count, at);
    }
    for (; at < to->item.value_length; at += 16) {
        add_terms(16 / LANES, is_widened, to, weights, rows, block, count, at);
    }
}

static void sum_alone(const query *to, const float *weights, const int32_t *rows, int64_t count) {
    add_values(false, to, weights, rows, NULL, count);
}

static void sum_together(const query *first, const int32_t *rows, int64_t start, int64_t count,
                         float *block) {
    const attn_item item = first->item;
    for (int64_t i = 0; i < count; i++) {
        const uint8_t *value = item.values + rows[start + i] * item.value_stride;
        prefetch_cell(item.values, item.value_stride, item.value_length, rows + start + i, count);
        for (int64_t at = 0; at < item.value_length; at += LANES) {
            f32v_store(block + i * item.value_length + at, f32v_load_f16(value + 2 * at));
        }
    }
    for (const query *each = first; each < first + first->sharers; each++) {
        add_values(true, each, each->scores + start, NULL, block, count);
    }
}

// ---- A batch of queries. ----

// Heads take turns on each block, because they lie side by side in the cache.
#define FOR_BLOCKS_AND_HEADS(batch, start, first)                                                  \
    for (int64_t start = 0; start < (batch)->common.count; start += (batch)->block_cells)          \
        for (query *first = (batch)->queries; first < (batch)->queries + (batch)->count;           \
             first += first->sharers)

// Adds the query's own cells, and turns all its scores into weights.
static void weigh(query_batch *batch, query *each, const query *first) {
    float *own_scores = each->scores + batch->common.count;
    list_own_cells(batch, &each->item);
    const row_list own = batch->own;
    score_alone(&each->item, own.rows, own.count, own_scores);
    const int32_t largest =
        largest_lane(largest_values(first->largest, &each->item, own.rows, own.count));
    const int64_t count = batch->common.count + own.count;
    const float peak = scale_scores(&each->item, each->scores, NULL, count, largest);
    exponentiate(each->scores, count, peak);
    int64_t total = 0;
    const int64_t summed = magnitude_bits(peak) < FLOAT_INFINITY ? count : 0;
    for (int64_t i = 0; i < summed; i++) {
        total += share_of_total(each->scores[i]);
    }
    each->unit = normalize_scores(&each->item, each->scores, NULL, count, largest, peak, total);
    memset(each->sums, 0, (size_t)each->item.value_length * sizeof *each->sums);
    sum_alone(each, own_scores, own.rows, own.count);
}

// A query whose unit is NaN gets sums that mean nothing, and the unit then hides them.
static void attend(query_batch *batch) {
    sort_cells(batch);
    const row_list common = batch->common;
    // Few sharers wait for memory, which is quickest when it is read nearly in order.
    const bool are_few =
        batch->queries[0].sharers < batch->count || batch->count < PYKLS_MAX_QUERIES / 3;
    batch->block_cells = are_few ? LANES : PYKLS_CELL_BLOCK;
    FOR_BLOCKS_AND_HEADS(batch, start, first) {
        const int64_t count = min_i64(batch->block_cells, common.count - start);
        if (first->sharers > 1) {
            score_together(first, common.rows, start, count, batch->block);
        } else {
            score_alone(&first->item, common.rows + start, count, first->scores + start);
        }
        first->largest = largest_values(first->largest, &first->item, common.rows + start, count);
    }
    query *const end = batch->queries + batch->count;
    for (query *first = batch->queries; first < end; first += first->sharers) {
        for (query *each = first; each < first + first->sharers; each++) {
            weigh(batch, each, first);
        }
    }
    FOR_BLOCKS_AND_HEADS(batch, start, first) {
        const int64_t count = min_i64(batch->block_cells, common.count - start);
        if (first->sharers > 1) {
            sum_together(first, common.rows, start, count, batch->block);
        } else {
            sum_alone(first, first->scores + start, common.rows + start, count);
        }
    }
    for (const query *each = batch->queries; each < end; each++) {
        for (int64_t at = 0; at < each->item.value_length; at += LANES) {
            const f32v sums = f32v_from_i32(i32v_load(each->sums + at));
            f32v_store(each->item.out + at, f32v_mul(sums, f32v_set1(each->unit)));
        }
    }
}

// Items count a KV head's query heads first, then the tokens, the KV heads and the streams. So
// neighbours have the same keys, and nearly the same mask.
static void flash_attn(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch) {
    const int64_t tokens = step->src[0].ne[1], heads = step->src[0].ne[2];
    const int64_t group = heads / step->src[1].ne[2], per_head = group * tokens;
    const int64_t room = pykls_cell_room(step), value_length = step->src[2].ne[0];
    // No batch spans two streams, nor the end of a prompt and its start.
    const int64_t span = per_head > PYKLS_MAX_QUERIES ? per_head : heads * tokens;
    query_batch batch;
    batch.common.rows = (int32_t *)scratch;
    batch.own.rows = batch.common.rows + room;
    batch.disputed = batch.own.rows + room;
    batch.block = (float *)(batch.disputed + room);
    float *const rest = batch.block + PYKLS_CELL_BLOCK * (step->src[1].ne[0] + value_length);
    for (; first < end; first += batch.count) {
        const int64_t left = min_i64(end - first, span - first % span);
        const int64_t batches = (left + PYKLS_MAX_QUERIES - 1) / PYKLS_MAX_QUERIES;
        batch.count = (left + batches - 1) / batches;
        for (int64_t i = 0; i < batch.count; i++) {
            const int64_t within = (first + i) % per_head;
            const int64_t head = (first + i) / per_head * group + within % group;
            float *scores = rest + i * (room + value_length);
            batch.queries[i] = (query){.item = attn_item_of(step, head * tokens + within / group),
                                       .scores = scores,
                                       .sums = (int32_t *)(scores + room),
                                       .sharers = min_i64(per_head - within, batch.count - i)};
        }
        attend(&batch);
    }
}

#endif
