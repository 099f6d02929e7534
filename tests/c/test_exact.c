// Exact mode's kernels against the golden hashes, and against the portable kernels on random
// shapes. Every tensor and the scratch memory have their least size, so that the sanitizer sees a
// stray read.

#include <math.h>
#include <string.h>

#include "check.h"
#include "exact/cpu/kernels.h"
#include "quant/fp16.h"

enum { MAX_TENSORS = 8, MASKED = 0xfc00 };

typedef struct {
    uint64_t random;
    void *tensors[MAX_TENSORS];
    int count;
} trial;

static int64_t below(trial *now, int64_t bound) {
    return next_random(&now->random) % bound;
}

static float any_float(trial *now) {
    return (float)(below(now, 20001) - 10000) / (float)(1000 + below(now, 9000));
}

// Of random bytes.
static pykls_view tensor(trial *now, int32_t type, int64_t row_bytes, const int64_t ne[4]) {
    const int64_t matrix = row_bytes * ne[1], bytes = matrix * ne[2] * ne[3];
    uint8_t *data = now->tensors[now->count++] = malloc((size_t)bytes);
    CHECK(data != NULL);
    for (int64_t i = 0; i < bytes; i++) {
        data[i] = (uint8_t)below(now, 256);
    }
    return (pykls_view){
        data, type, {ne[0], ne[1], ne[2], ne[3]}, {0, row_bytes, matrix, matrix * ne[2]}};
}

static pykls_view floats(trial *now, int32_t type, const int64_t ne[4]) {
    const pykls_view view = tensor(now, type, ne[0] * (type == PYKLS_F32 ? 4 : 2), ne);
    for (int64_t i = 0; i < ne[0] * pykls_nrows(&view); i++) {
        const float value = any_float(now);
        if (type == PYKLS_F32) {
            ((float *)view.data)[i] = value;
        } else {
            const uint16_t upper = (uint16_t)(pykls_fp32_to_bits(value) >> 16);
            ((uint16_t *)view.data)[i] = type == PYKLS_F16 ? pykls_fp32_to_fp16(value) : upper;
        }
    }
    return view;
}

static pykls_view quantized(trial *now, const pykls_layout *layout, const int64_t ne[4]) {
    const int64_t blocks = ne[0] / layout->blck_size;
    const pykls_view view = tensor(now, layout->type, blocks * layout->type_size, ne);
    for (int64_t block = 0; block < blocks * ne[1]; block++) {
        uint8_t *scales = view.data + block * layout->type_size + layout->d_at;
        scales[1] &= 0xbf; // which keeps them finite
        scales[layout->has_mins ? 3 : 1] &= 0xbf;
    }
    // Zeros, a subnormal number, the largest one, infinities and a NaN.
    static const uint16_t EDGES[] = {0, 0x8000, 1, 0x7bff, 0x7c00, 0xfc00, 0x7e00};
    for (int64_t row = 0; row < ne[1]; row += 3) {
        memcpy(pykls_row(&view, row) + layout->d_at, &EDGES[below(now, 7)], sizeof *EDGES);
    }
    return view;
}

// In tasks of up to `most` items.
static void run(trial *now, const pykls_exact_kernels *kernels, const pykls_step *step,
                int64_t most) {
    const size_t bytes =
        pykls_scratch_bytes(step) / PYKLS_CACHE_LINE * PYKLS_CACHE_LINE + PYKLS_CACHE_LINE;
    uint8_t *scratch = aligned_alloc(PYKLS_CACHE_LINE, bytes);
    CHECK(scratch != NULL);
    memset(scratch, 0xff, bytes);
    for (int64_t first = 0, end, items = pykls_items(step); first < items; first = end) {
        end = first + 1 + below(now, most);
        end = end < items ? end : items;
        kernels->run(step, first, end, scratch);
    }
    free(scratch);
}

// Processors disagree on the sign of a NaN, so any two count as equal.
static void compare(trial *now, const pykls_exact_kernels *kernels, pykls_step *step,
                    const int64_t ne[4]) {
    const pykls_view expected = step->dst = floats(now, PYKLS_F32, ne);
    run(now, &pykls_exact_portable, step, 1);
    step->dst = floats(now, PYKLS_F32, ne);
    run(now, kernels, step, below(now, 2) ? 5 : 1000);
    const float *a = (const float *)expected.data, *b = (const float *)step->dst.data;
    for (int64_t i = 0; i < ne[0] * pykls_nrows(&expected); i++) {
        CHECK(pykls_fp32_to_bits(a[i]) == pykls_fp32_to_bits(b[i]) || (isnan(a[i]) && isnan(b[i])));
    }
    while (now->count) {
        free(now->tensors[--now->count]);
    }
}

static void try_mul_mat(trial *now, const pykls_exact_kernels *kernels, int32_t type, int64_t rows,
                        int64_t most_length, int64_t tokens) {
    const pykls_layout *layout = pykls_read_layout_of(type);
    const int64_t unit = layout ? layout->blck_size : PYKLS_WIDTH;
    const int64_t length = most_length - unit * below(now, 512 / unit);
    const int64_t shape[] = {length, rows, 1, 1}, batch[] = {length, tokens, 1, 1};
    pykls_step step = {.op = PYKLS_MUL_MAT};
    step.src[0] = layout ? quantized(now, layout, shape) : floats(now, type, shape);
    step.src[1] = floats(now, PYKLS_F32, batch);
    if (layout) {
        const pykls_view codes = tensor(now, 0, PYKLS_ACTIVATION_BYTES(length), batch);
        const pykls_step quantize = {.op = PYKLS_QUANTIZE, .dst = codes, .src = {step.src[1]}};
        run(now, kernels, &quantize, 3);
        step.src[1] = codes;
        step.layout = *layout;
    }
    compare(now, kernels, &step, (int64_t[]){rows, tokens, 1, 1});
}

// Causal within a window; that, with holes; or two sequences that share a cache.
static pykls_view any_mask(trial *now, const int64_t ne[4]) {
    const pykls_view mask = tensor(now, PYKLS_F16, 2 * ne[0], ne);
    const int64_t kind = below(now, 4), window = 1 + below(now, 3 * ne[0]);
    for (int64_t row = 0; row < pykls_nrows(&mask); row++) {
        const int64_t last = ne[0] - ne[1] + row % ne[1];
        for (int64_t cell = 0; cell < ne[0]; cell++) {
            const bool is_hidden = cell > last || cell <= last - window ||
                                   (kind == 0 && below(now, 40) == 0) ||
                                   (kind == 1 && cell % 2 != row / 3 % 2);
            ((uint16_t *)pykls_row(&mask, row))[cell] = is_hidden ? MASKED : 0;
        }
    }
    return mask;
}

static void try_flash_attn(trial *now, const pykls_exact_kernels *kernels) {
    const int64_t key_length = 16 + 16 * below(now, 9), value_length = 16 + 16 * below(now, 9);
    const int64_t kv_heads = 1 + below(now, 3), heads = kv_heads * (1 + below(now, 4));
    const int64_t tokens = 1 + below(now, 2) * below(now, 24), streams = 1 + below(now, 2);
    const int64_t cells = 1 + below(now, 150), has_rows = below(now, 3) == 0;
    const int64_t caches = has_rows ? 1 : streams;
    pykls_step step = {.op = PYKLS_FLASH_ATTN_EXT, .factor = below(now, 2) ? 0.02f : 1};
    step.src[0] = floats(now, PYKLS_F32, (int64_t[]){key_length, tokens, heads, streams});
    step.src[1] = floats(now, PYKLS_F16, (int64_t[]){key_length, cells, kv_heads, caches});
    step.src[2] = floats(now, PYKLS_F16, (int64_t[]){value_length, cells, kv_heads, caches});
    step.src[3] = any_mask(now, (int64_t[]){cells, tokens, 1, streams});
    if (has_rows) {
        step.src[4] = tensor(now, PYKLS_I32, 4 * cells, (int64_t[]){cells, streams, 1, 1});
        for (int64_t i = 0; i < cells * streams; i++) {
            ((int32_t *)step.src[4].data)[i] = (int32_t)below(now, cells);
        }
    }
    step.term = below(now, 4) ? 0 : 5;
    if (below(now, 4) == 0) {
        step.src[5] = floats(now, PYKLS_F32, (int64_t[]){heads, 1, 1, 1});
    }
    // One large value, infinity or NaN, which must touch only the queries that see it.
    static const uint16_t OUTLIERS[] = {0x7000, 0xf400, 0x7c00, 0x7e00};
    const pykls_view *spoiled = &step.src[1 + below(now, 2)];
    uint16_t *row = (uint16_t *)pykls_at(spoiled, cells - 1 - below(now, cells) / 3, 0, 0);
    row[below(now, spoiled->ne[0])] = OUTLIERS[below(now, 4)];
    compare(now, kernels, &step, (int64_t[]){value_length, heads, tokens, streams});
}

void test_exact(const pykls_engine *engine) {
    for (size_t index = 0; index < pykls_check_count(); index++) {
        if (pykls_check_digest(engine, index) != pykls_check_golden(index)) {
            fprintf(stderr, "%s: other bits in %s\n", engine->name, pykls_check_name(index));
            exit(1);
        }
    }
    const pykls_exact_kernels *kernels = engine->cpu_kernels;
    if (kernels == &pykls_exact_portable) {
        return;
    }
    trial now = {.random = 1};
    for (int32_t type = 0; type <= PYKLS_MXFP4; type++) {
        if (pykls_read_layout_of(type) || pykls_is_float(type)) {
            for (int64_t tokens = 1; tokens <= 13; tokens++) {
                try_mul_mat(&now, kernels, type, 1 + below(&now, 36), 512, tokens);
            }
            // More rows, and longer ones, than the kernels unpack at a time.
            try_mul_mat(&now, kernels, type, 70, 2560, 8);
        }
    }
    for (int round = 0; round < 60; round++) {
        try_flash_attn(&now, kernels);
    }
}
