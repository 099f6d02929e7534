#include "translate.h"

#include <string.h>

#include "../../quant/fp16.h"

enum { GGML_ROPE_TYPE_NORMAL = 0, GGML_ROPE_TYPE_NEOX = 2 };

#define REQUIRE(condition, lack)                                                                   \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            return lack;                                                                           \
        }                                                                                          \
    } while (0)

#define OP(name) {#name, PYKLS_##name}

static const char SHAPES[] = "tensors of these types or shapes";

static pykls_view view_of(const ggml_tensor *tensor) {
    pykls_view view = {0};
    for (int i = 0; tensor && i < 4; i++) {
        view.ne[i] = tensor->ne[i];
        view.nb[i] = (int64_t)tensor->nb[i];
        view.data = tensor->data;
        view.type = tensor->type;
    }
    return view;
}

static float op_param_f32(const ggml_tensor *node, int index) {
    return pykls_fp32_from_bits((uint32_t)node->op_params[index]);
}

static bool holds(const pykls_view *view, int32_t type) {
    return view->type == type && view->nb[0] == (type == PYKLS_F16 ? 2 : 4);
}

static bool is_matrix(const pykls_view *view) {
    return view->ne[2] == 1 && view->ne[3] == 1;
}

static bool is_list(const pykls_view *view) {
    return (view->type == PYKLS_I32 || view->type == PYKLS_I64) && pykls_nrows(view) == 1;
}

static pykls_view prepared(int64_t length, int64_t rows, int64_t bytes) {
    return (pykls_view){
        NULL, PYKLS_F32, {length, rows, 1, 1}, {4, bytes, bytes * rows, bytes * rows}};
}

static const char *use_weights(pykls_step *step) {
    const pykls_view *weights = &step->src[0];
    const pykls_layout *layout = pykls_layout_of(weights->type);
    REQUIRE(layout || pykls_is_float(weights->type), "weights of this type");
    REQUIRE(is_matrix(weights) && weights->nb[0] <= weights->nb[1], SHAPES);
    if (layout) {
        step->layout = *layout;
    }
    return holds(&step->dst, PYKLS_F32) ? NULL : SHAPES;
}

static const char *mul_mat(pykls_translation *to) {
    pykls_step *step = &to->step;
    const pykls_view src1 = step->src[1];
    const int64_t length = src1.ne[0];
    REQUIRE(holds(&src1, PYKLS_F32), SHAPES);
    REQUIRE(length % PYKLS_WIDTH == 0, "rows whose length is no multiple of 8");
    if (!pykls_is_float(step->src[0].type)) {
        step->src[1] = prepared(length, pykls_nrows(&src1), PYKLS_ACTIVATION_BYTES(length));
        to->preparation_kind = PYKLS_FOR_MUL_MAT;
        to->preparation = (pykls_step){.op = PYKLS_QUANTIZE, .dst = step->src[1], .src = {src1}};
    }
    return use_weights(step);
}

static const char *rope(const ggml_tensor *node, pykls_translation *to) {
    pykls_step *step = &to->step;
    const int32_t n_dims = node->op_params[1], mode = node->op_params[2];
    REQUIRE(mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX, "this kind of RoPE");
    // llama.cpp derives YaRN's factors with libm.
    REQUIRE(op_param_f32(node, 7) == 0 && op_param_f32(node, 8) == 1, "YaRN or other scaled RoPE");
    REQUIRE(node->op_params[15] == 0 && n_dims > 0 && n_dims % 2 == 0 && n_dims <= node->ne[0] &&
                step->src[1].type == PYKLS_I32 &&
                (!node->src[2] || holds(&step->src[2], PYKLS_F32)),
            SHAPES);
    REQUIRE(op_param_f32(node, 5) > 0 && op_param_f32(node, 5) < 1e30f, "such a frequency base");
    to->preparation_kind = PYKLS_FOR_ROPE;
    to->preparation = (pykls_step){.op = PYKLS_ROPE_CACHE,
                                   .dst = prepared(n_dims, node->ne[2], 4 * (int64_t)n_dims),
                                   .src = {step->src[1], step->src[2]},
                                   .factor = op_param_f32(node, 6),
                                   .term = op_param_f32(node, 5)};
    step->src[1] = to->preparation.dst;
    step->is_neox = mode == GGML_ROPE_TYPE_NEOX;
    return NULL;
}

static const char *flash_attn(const ggml_tensor *node, pykls_step *step) {
    const pykls_view *src = step->src;
    REQUIRE(op_param_f32(node, 1) == 0 && op_param_f32(node, 2) == 0, "ALiBi or capped scores");
    REQUIRE(!node->src[4], "attention sinks");
    step->src[4] = view_of(node->src[5]);
    REQUIRE(holds(&src[1], PYKLS_F16) && holds(&src[2], PYKLS_F16), "a cache that is not F16");
    REQUIRE(src[1].ne[0] % 16 == 0 && src[2].ne[0] % 16 == 0,
            "heads that are no multiple of 16 wide");
    REQUIRE(holds(&src[3], PYKLS_F16) && src[3].ne[2] == 1 && src[3].ne[3] == src[0].ne[3] &&
                src[1].ne[3] == (node->src[5] ? 1 : src[0].ne[3]) && src[1].ne[2] == src[2].ne[2],
            SHAPES);
    return NULL;
}

static const char *check_operands(const ggml_tensor *node, pykls_translation *to) {
    pykls_step *step = &to->step;
    const pykls_view *dst = &step->dst, *src = step->src;
    switch (step->op) {
    case PYKLS_MUL_MAT:
        return mul_mat(to);
    case PYKLS_GET_ROWS:
        return is_list(&src[1]) ? use_weights(step) : SHAPES;
    case PYKLS_SET_ROWS:
        REQUIRE(holds(&src[0], PYKLS_F32) && is_list(&src[1]) && is_matrix(dst), SHAPES);
        return holds(dst, PYKLS_F16) ? NULL : "a cache that is not F16";
    default:
        REQUIRE(holds(dst, PYKLS_F32) && holds(&src[0], PYKLS_F32), SHAPES);
    }
    switch (step->op) {
    case PYKLS_ROPE:
        return rope(node, to);
    case PYKLS_FLASH_ATTN_EXT:
        return flash_attn(node, step);
    case PYKLS_ADD:
    case PYKLS_MUL:
    case PYKLS_SWIGLU:
        return holds(&src[1], PYKLS_F32) && src[1].ne[0] == dst->ne[0] ? NULL : SHAPES;
    case PYKLS_RMS_NORM:
    case PYKLS_NORM:
        return dst->ne[0] % PYKLS_WIDTH ? "rows whose length is no multiple of 8" : NULL;
    default:
        return NULL;
    }
}

void pykls_translate(const ggml_tensor *node, const char *name, pykls_translation *to) {
    static const char *const VIEWS[] = {"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "NONE"};
    static const struct {
        const char *name;
        pykls_op op;
    } KNOWN[] = {
        OP(MUL_MAT),        OP(ADD),      OP(MUL),  OP(RMS_NORM),
        OP(ROPE),           OP(SET_ROWS), OP(NORM), OP(SWIGLU),
        OP(FLASH_ATTN_EXT), OP(GET_ROWS), OP(GELU), OP(SCALE),
    };
    to->refusal = NULL;
    to->has_step = false;
    to->preparation_kind = -1;
    if (!(node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
        return;
    }
    for (size_t i = 0; node->view_src && i < sizeof VIEWS / sizeof *VIEWS; i++) {
        if (strcmp(name, VIEWS[i]) == 0) {
            return;
        }
    }
    for (size_t i = 0; i < sizeof KNOWN / sizeof *KNOWN; i++) {
        if (name[0] == KNOWN[i].name[0] && strcmp(name, KNOWN[i].name) == 0) {
            to->step = (pykls_step){.op = KNOWN[i].op,
                                    .dst = view_of(node),
                                    .factor = op_param_f32(node, 0),
                                    .term = op_param_f32(node, 1)};
            for (int source = 0; source < 4; source++) {
                to->step.src[source] = view_of(node->src[source]);
            }
            to->refusal = check_operands(node, to);
            to->has_step = !to->refusal && pykls_items(&to->step) > 0;
            return;
        }
    }
    to->refusal = strcmp(name, "NONE") ? "this operation" : NULL;
}
