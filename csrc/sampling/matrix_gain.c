// Quantization moves the model's last hidden state in a way that its logits partly give away.
// A low-rank map estimates that shift from the logits of a few anchor tokens, and the model's own
// output matrix turns it into a correction for any token. docs/format.md has the formulas.

#include "matrix_gain.h"

#include <math.h>
#include <stdlib.h>

// With 8-bit weights and PYKLS_MAX_ANCHORS inputs, no sum of such codes leaves 32 bits. Integer
// sums have no order, so the compiler may vectorise them as it likes.
enum { LARGEST_CODE = 4095, CACHE_LINE = 64, ROWS_AHEAD = 4 };

bool pykls_matrix_gain_is_valid(const pykls_matrix_gain *gain, int32_t n_vocab) {
    if (gain->anchor_count < 1 || gain->anchor_count > PYKLS_MAX_ANCHORS || gain->rank < 1 ||
        gain->rank > PYKLS_MAX_ANCHORS || gain->width < 1 || !(gain->limit > 0)) {
        return false;
    }
    for (int32_t i = 0; i < gain->anchor_count; i++) {
        if (gain->anchors[i] < 0 || gain->anchors[i] >= n_vocab) {
            return false;
        }
    }
    return true;
}

pykls_status pykls_matrix_work_init(pykls_matrix_work *work, const pykls_matrix_gain *gain,
                                    size_t active) {
    work->codes = malloc(PYKLS_MAX_ANCHORS * sizeof *work->codes);
    work->values = malloc(PYKLS_MAX_ANCHORS * sizeof *work->values);
    // Both are padded with zeros to whole groups.
    work->shift = calloc((size_t)gain->width + PYKLS_GROUP, sizeof *work->shift);
    work->row = calloc((size_t)gain->width + PYKLS_GROUP, sizeof *work->row);
    work->corrections = malloc(active * sizeof *work->corrections);
    const bool ready = work->codes && work->values && work->shift && work->row && work->corrections;
    return ready ? PYKLS_OK : PYKLS_NO_MEMORY;
}

void pykls_matrix_work_release(pykls_matrix_work *work) {
    free(work->codes);
    free(work->values);
    free(work->shift);
    free(work->row);
    free(work->corrections);
}

// Returns the size of one step of the codes, or 0 if the values are unusable.
static float encode(const float *values, size_t count, int16_t *codes) {
    float largest = 0;
    bool finite = true;
    for (size_t i = 0; i < count; i++) {
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
        finite &= fabsf(values[i]) <= PYKLS_LARGEST_LOGIT;
    }
    const bool usable = finite && largest > 1e-20f;
    const float per_unit = usable ? LARGEST_CODE / largest : 0;
    for (size_t i = 0; i < count; i++) {
        codes[i] = usable ? (int16_t)(values[i] * per_unit + copysignf(0.5f, values[i])) : 0;
    }
    return usable ? largest / LARGEST_CODE : 0;
}

// `inputs` and `outputs` may be the same array.
static void multiply(const pykls_kernels *kernels, const int8_t *matrix, const float *scales,
                     const float *inputs, size_t columns, float *outputs, size_t rows,
                     int16_t *codes) {
    const float step = encode(inputs, columns, codes);
    for (size_t row = 0; row < rows; row++) {
        const int32_t sum = kernels->integer_dot(matrix + row * columns, codes, columns);
        outputs[row] = (float)sum * step * scales[row];
    }
}

static void estimate_shift(const pykls_matrix_gain *gain, pykls_matrix_work *work,
                           const pykls_scan *scan) {
    const size_t anchors = (size_t)gain->anchor_count, rank = (size_t)gain->rank;
    double total = 0;
    size_t unmasked = 0;
    for (size_t i = 0; i < anchors; i++) {
        const float logit = scan->logits[gain->anchors[i]];
        work->values[i] = logit > PYKLS_MASKED_AT ? logit - gain->anchor_means[i] : NAN;
        if (!isnan(work->values[i])) {
            total += (double)work->values[i];
            unmasked++;
        }
    }
    const float level = unmasked ? (float)(total / (double)unmasked) : 0.0f;
    for (size_t i = 0; i < anchors; i++) {
        work->values[i] = isnan(work->values[i]) ? 0.0f : work->values[i] - level;
    }
    multiply(scan->kernels, gain->projection, gain->projection_scales, work->values, anchors,
             work->values, rank, work->codes);
    multiply(scan->kernels, gain->expansion, gain->expansion_scales, work->values, rank,
             work->shift, (size_t)gain->width, work->codes);
}

static const char *stored_row(const pykls_matrix_gain *gain, int32_t token) {
    return (const char *)gain->output_rows + (size_t)token * gain->row_bytes;
}

// The rows lie scattered over a matrix that is far larger than the caches.
static void prefetch_row(const pykls_matrix_gain *gain, int32_t token) {
#if defined(__GNUC__) || defined(__clang__)
    for (size_t offset = 0; offset < gain->row_bytes; offset += CACHE_LINE) {
        __builtin_prefetch(stored_row(gain, token) + offset);
    }
#else
    (void)gain, (void)token;
#endif
}

static float shift_of_logit(const pykls_matrix_gain *gain, pykls_matrix_work *work,
                            const pykls_kernels *kernels, int32_t token) {
    const size_t width = (size_t)gain->width;
    if (gain->row_to_float) {
        gain->row_to_float(stored_row(gain, token), work->row, gain->width);
    } else {
        memcpy(work->row, stored_row(gain, token), width * sizeof *work->row);
    }
    return kernels->dot(work->row, work->shift, (width + PYKLS_GROUP - 1) / PYKLS_GROUP);
}

size_t pykls_matrix_gain_apply(const pykls_matrix_gain *gain, pykls_matrix_work *work,
                               pykls_scan *scan, size_t active, int32_t *members) {
    estimate_shift(gain, work, scan);
    const size_t count = pykls_scan_best(scan, active), upper = count / 2;
    pykls_rank_select(scan->ranks, count, upper);
    for (size_t i = 0; i < count; i++) {
        members[i] = pykls_rank_token(scan->ranks[i]);
    }

    // The tail stays as it is, and the lower half of the set stands in for it.
    double lower_total = 0;
    for (size_t i = 0; i < count; i++) {
        if (i + ROWS_AHEAD < count) {
            prefetch_row(gain, members[i + ROWS_AHEAD]);
        }
        const int32_t token = members[i];
        work->corrections[i] = shift_of_logit(gain, work, scan->kernels, token) +
                               gain->bias_scale * gain->bias[token] +
                               gain->sharpening * (scan->logits[token] - scan->mean);
        lower_total += i >= upper ? (double)work->corrections[i] : 0;
    }
    for (size_t i = 0; i < count; i++) {
        const double correction = (double)work->corrections[i] -
                                  lower_total / (double)(count - upper) - (double)gain->tail_offset;
        if (!isnan(correction)) {
            const double limit = (double)gain->limit;
            scan->logits[members[i]] += (float)(correction > limit    ? limit
                                                : correction < -limit ? -limit
                                                                      : correction);
        }
    }
    return count;
}
