// Runs steps on an engine without ggml, so that engines can be compared.

#include <stdlib.h>
#include <string.h>

#include "../quant/fp16.h"
#include "step.h"

enum { ALIGNMENT = 64, ARENA_BYTES = 1 << 20, MAX_STEPS = 96, TOKENS = 5, ROWS = 19 };

static int64_t row_size(int32_t type, int64_t length) {
    const pykls_layout *layout = pykls_layout_of(type);
    if (layout) {
        return length / layout->blck_size * layout->type_size;
    }
    return length * (type == PYKLS_F16 || type == PYKLS_BF16 ? 2 : 4);
}

// The host's copy of a stretch of the engine's memory, and the steps to run there.
typedef struct {
    uint8_t *host, *base;
    size_t used, count;
    uint64_t random;
    pykls_step steps[MAX_STEPS];
} bench;

static pykls_view reserve(bench *on, int32_t type, int64_t bytes, int64_t length, int64_t rows,
                          int64_t matrices) {
    const int64_t all = bytes * rows * matrices;
    const pykls_view view = {
        on->base + on->used, type, {length, rows, matrices, 1}, {0, bytes, bytes * rows, all}};
    on->used += (size_t)(all + ALIGNMENT - all % ALIGNMENT);
    return view;
}

static pykls_view tensor(bench *on, int32_t type, int64_t length, int64_t rows, int64_t matrices) {
    return reserve(on, type, row_size(type, length), length, rows, matrices);
}

static void *on_host(const bench *on, pykls_view view) {
    return on->host + (view.data - on->base);
}

static pykls_step *add_step(bench *on, pykls_op op, pykls_view out, pykls_view first,
                            pykls_view second) {
    const pykls_layout *layout = pykls_layout_of(first.type);
    pykls_step *step = &on->steps[on->count++];
    *step = (pykls_step){.op = op, .dst = out, .src = {first, second}};
    if (layout) {
        step->layout = *layout;
    }
    return step;
}

static pykls_view add_mul_mat(bench *on, pykls_view weights, pykls_view in) {
    const int64_t length = in.ne[0], tokens = in.ne[1];
    if (!pykls_is_float(weights.type)) {
        const pykls_view codes = reserve(on, 0, PYKLS_ACTIVATION_BYTES(length), length, tokens, 1);
        in = add_step(on, PYKLS_QUANTIZE, codes, in, in)->dst;
    }
    const pykls_view out = tensor(on, PYKLS_F32, weights.ne[1], tokens, 1);
    return add_step(on, PYKLS_MUL_MAT, out, weights, in)->dst;
}

static bench *open_bench(const pykls_engine *engine, size_t bytes) {
    bench *on = calloc(1, sizeof *on + bytes);
    if (on && (on->base = engine->allocate(bytes))) {
        on->host = (uint8_t *)(on + 1);
        return on;
    }
    free(on);
    return NULL;
}

static bool run_bench(const pykls_engine *engine, bench *on) {
    const bool succeeded = engine->write(on->base, on->host, on->used) &&
                           engine->run(engine, on->steps, on->count) &&
                           engine->read(on->host, on->base, on->used);
    engine->release(on->base);
    return succeeded;
}

pykls_status pykls_exact_mul_mat(const pykls_engine *engine, pykls_weights weights, int64_t rows,
                                 int64_t length, const float *in, int64_t tokens, float *out) {
    const pykls_layout *layout = pykls_layout_of(weights.type);
    if (!(layout || pykls_is_float(weights.type)) || rows < 1 || tokens < 1 || length < 1 ||
        length % (layout ? layout->blck_size : PYKLS_WIDTH)) {
        return PYKLS_BAD_ARGUMENT;
    }
    const int64_t per_token = 4 * length + PYKLS_ACTIVATION_BYTES(length) + 4 * rows;
    const int64_t bytes = rows * row_size(weights.type, length) + tokens * per_token;
    bench *on = open_bench(engine, (size_t)bytes + 4 * ALIGNMENT);
    if (!on) {
        return PYKLS_NO_MEMORY;
    }
    const pykls_view matrix = tensor(on, weights.type, length, rows, 1);
    const pykls_view given = tensor(on, PYKLS_F32, length, tokens, 1);
    memcpy(on_host(on, matrix), weights.data, (size_t)matrix.nb[3]);
    memcpy(on_host(on, given), in, (size_t)given.nb[3]);
    const pykls_view result = add_mul_mat(on, matrix, given);
    const bool succeeded = run_bench(engine, on);
    memcpy(out, on_host(on, result), (size_t)result.nb[3]);
    free(on);
    return succeeded ? PYKLS_OK : PYKLS_NO_MEMORY;
}

// ---- The digest. ----

static uint32_t next_random(bench *on) {
    on->random = on->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(on->random >> 32);
}

// Of either sign, and over eight powers of two.
static float next_float(bench *on) {
    const uint32_t bits = next_random(on);
    return pykls_fp32_from_bits((bits & 0x807fffff) | (121 + (bits >> 23 & 7)) << 23);
}

static pykls_view random_tensor(bench *on, int32_t type, int64_t length, int64_t rows,
                                int64_t matrices) {
    const pykls_view view = tensor(on, type, length, rows, matrices);
    const pykls_layout *layout = pykls_layout_of(type);
    uint8_t *bytes = on_host(on, view);
    for (int64_t i = 0; i < view.nb[3] / 2; i++) {
        const float value = next_float(on);
        const uint32_t bits = pykls_fp32_to_bits(value);
        const int64_t from_d = layout ? 2 * i % layout->type_size - layout->d_at : 0;
        const bool is_scale = layout && from_d >= 0 && from_d <= 2 * layout->has_mins;
        if (type == PYKLS_F32) {
            ((float *)bytes)[i / 2] = value;
        } else if (type == PYKLS_F16 || is_scale) { // some of these are subnormal
            ((uint16_t *)bytes)[i] = pykls_fp32_to_fp16(is_scale ? value / 1024 : value);
        } else {
            ((uint16_t *)bytes)[i] = (uint16_t)(type == PYKLS_BF16 ? bits >> 16 : bits);
        }
    }
    return view;
}

static pykls_view numbers(bench *on, int32_t spacing) {
    const pykls_view view = tensor(on, PYKLS_I32, TOKENS, 1, 1);
    for (int32_t i = 0; i < TOKENS; i++) {
        ((int32_t *)on_host(on, view))[i] = i * spacing;
    }
    return view;
}

static void add_weight_steps(bench *on) {
    for (int32_t type = 0; type <= PYKLS_BF16; type++) {
        const pykls_layout *layout = pykls_layout_of(type);
        if (layout || pykls_is_float(type)) {
            const int64_t length = layout && !pykls_is_flat(layout) ? 512 : 288;
            const pykls_view weights = random_tensor(on, type, length, ROWS, 1);
            add_mul_mat(on, weights, random_tensor(on, PYKLS_F32, length, TOKENS, 1));
            const pykls_view out = tensor(on, PYKLS_F32, length, TOKENS, 1);
            add_step(on, PYKLS_GET_ROWS, out, weights, numbers(on, 3));
        }
    }
}

static void add_row_steps(bench *on) {
    const pykls_view in = random_tensor(on, PYKLS_F32, 80, 2, TOKENS);
    const pykls_view other = random_tensor(on, PYKLS_F32, 80, 2, 1), none = {0};
    for (int op = PYKLS_ADD; op <= PYKLS_SWIGLU; op++) {
        const pykls_view out = tensor(on, PYKLS_F32, 80, 2, TOKENS);
        pykls_step *step = add_step(on, (pykls_op)op, out, in, other);
        step->factor = step->term = 0.3f;
    }
    for (int variant = 0; variant < 2; variant++) {
        const pykls_view cache = tensor(on, PYKLS_F32, 64, TOKENS, 1);
        pykls_step *step =
            add_step(on, PYKLS_ROPE_CACHE, cache, numbers(on, 9001), variant ? other : none);
        step->factor = 0.5f;
        step->term = 10000;
        const pykls_view out = tensor(on, PYKLS_F32, 80, 2, TOKENS);
        add_step(on, PYKLS_ROPE, out, in, cache)->is_neox = variant;
    }
}

static void add_attention_steps(bench *on) {
    enum { HEAD = 80, CELLS = 45 };
    const pykls_view keys = random_tensor(on, PYKLS_F16, HEAD, CELLS, 1);
    const pykls_view mask = tensor(on, PYKLS_F16, CELLS, TOKENS, 1);
    for (int i = 0; i < CELLS * TOKENS; i++) {
        ((uint16_t *)on_host(on, mask))[i] = next_random(on) % 4 ? 0 : 0xfc00;
    }
    const pykls_view new_keys = random_tensor(on, PYKLS_F32, HEAD, TOKENS, 1);
    add_step(on, PYKLS_SET_ROWS, keys, new_keys, numbers(on, 7));
    const pykls_view queries = random_tensor(on, PYKLS_F32, HEAD, TOKENS, 2);
    pykls_step *step =
        add_step(on, PYKLS_FLASH_ATTN_EXT, tensor(on, PYKLS_F32, HEAD, 2, TOKENS), queries, keys);
    step->src[2] = random_tensor(on, PYKLS_F16, HEAD, CELLS, 1);
    step->src[3] = mask;
    step->factor = 0.2f;
}

uint64_t pykls_engine_digest(const pykls_engine *engine) {
    bench *on = open_bench(engine, ARENA_BYTES);
    if (!on) {
        return 0;
    }
    add_weight_steps(on);
    add_row_steps(on);
    add_attention_steps(on);
    uint64_t digest = run_bench(engine, on);
    for (size_t i = 0; digest && i < on->used; i++) {
        digest = (digest ^ on->host[i]) * 0x100000001b3u + 1;
    }
    free(on);
    return digest;
}
