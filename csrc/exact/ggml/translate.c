#include "translate.h"

#include <string.h>

#include "../../quant/half.h"

enum { ROPE_NEIGHBOURS = 0, ROPE_HALVES = 2 };

#define REQUIRE(condition, lack)                                                                   \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            return lack;                                                                           \
        }                                                                                          \
    } while (0)

static const char SHAPES[] = "tensors of these types or shapes";

static pykls_view view_of(const ggml_tensor *tensor) {
    pykls_view view = {0};
    for (int i = 0; tensor && i < 4; i++) {
        view.count[i] = tensor->count[i];
        view.stride[i] = (int64_t)tensor->stride[i];
        view.data = tensor->data;
        view.type = tensor->type;
    }
    return view;
}

static float parameter(const ggml_tensor *node, int index) {
    return pykls_float_of_bits((uint32_t)node->parameters[index]);
}

static bool holds(const pykls_view *view, int32_t type) {
    return view->type == type && view->stride[0] == (type == PYKLS_F16 ? 2 : 4);
}

static bool is_matrix(const pykls_view *view) {
    return view->count[2] == 1 && view->count[3] == 1;
}

static bool is_list(const pykls_view *view) {
    return (view->type == PYKLS_I32 || view->type == PYKLS_I64) && pykls_rows(view) == 1;
}

static pykls_view prepared(int64_t length, int64_t rows, int64_t bytes) {
    return (pykls_view){
        NULL, PYKLS_F32, {length, rows, 1, 1}, {4, bytes, bytes * rows, bytes * rows}};
}

static const char *use_weights(pykls_step *step) {
    const pykls_view *weights = &step->in[0];
    const pykls_layout *layout = pykls_layout_of(weights->type);
    REQUIRE(layout || pykls_is_float(weights->type), "weights of this type");
    REQUIRE(is_matrix(weights) && weights->stride[0] <= weights->stride[1], SHAPES);
    if (layout) {
        step->layout = *layout;
    }
    return holds(&step->out, PYKLS_F32) ? NULL : SHAPES;
}

static const char *product(pykls_translation *to) {
    pykls_step *step = &to->step;
    const pykls_view in = step->in[1];
    const int64_t length = in.count[0];
    REQUIRE(holds(&in, PYKLS_F32), SHAPES);
    REQUIRE(length % PYKLS_WIDTH == 0, "rows whose length is no multiple of 8");
    if (!pykls_is_float(step->in[0].type)) {
        step->in[1] = prepared(length, pykls_rows(&in), PYKLS_ACTIVATION_BYTES(length));
        to->preparation_kind = PYKLS_FOR_PRODUCTS;
        to->preparation = (pykls_step){.operation = PYKLS_QUANTIZE, .out = step->in[1], .in = {in}};
    }
    return use_weights(step);
}

static const char *rotation(const ggml_tensor *node, pykls_translation *to) {
    pykls_step *step = &to->step;
    const int32_t turned = node->parameters[1], mode = node->parameters[2];
    REQUIRE(mode == ROPE_NEIGHBOURS || mode == ROPE_HALVES, "this kind of rotation");
    // llama.cpp derives YaRN's factors with libm.
    REQUIRE(parameter(node, 7) == 0 && parameter(node, 8) == 1, "YaRN or other scaled rotations");
    REQUIRE(node->parameters[15] == 0 && turned > 0 && turned % 2 == 0 &&
                turned <= node->count[0] && step->in[1].type == PYKLS_I32 &&
                (!node->sources[2] || holds(&step->in[2], PYKLS_F32)),
            SHAPES);
    REQUIRE(parameter(node, 5) > 0 && parameter(node, 5) < 1e30f, "such a frequency base");
    to->preparation_kind = PYKLS_FOR_ROTATIONS;
    to->preparation = (pykls_step){.operation = PYKLS_ANGLES,
                                   .out = prepared(turned, node->count[2], 4 * (int64_t)turned),
                                   .in = {step->in[1], step->in[2]},
                                   .factor = parameter(node, 6),
                                   .term = parameter(node, 5)};
    step->in[1] = to->preparation.out;
    step->pairs_are_apart = mode == ROPE_HALVES;
    return NULL;
}

static const char *attention(const ggml_tensor *node, pykls_step *step) {
    const pykls_view *in = step->in;
    REQUIRE(parameter(node, 1) == 0 && parameter(node, 2) == 0, "ALiBi or capped scores");
    REQUIRE(!node->sources[4], "attention sinks");
    step->in[4] = view_of(node->sources[5]);
    REQUIRE(holds(&in[1], PYKLS_F16) && holds(&in[2], PYKLS_F16), "a cache that is not F16");
    REQUIRE(in[1].count[0] % 16 == 0 && in[2].count[0] % 16 == 0,
            "heads that are no multiple of 16 wide");
    REQUIRE(holds(&in[3], PYKLS_F16) && in[3].count[2] == 1 && in[3].count[3] == in[0].count[3] &&
                in[1].count[3] == (node->sources[5] ? 1 : in[0].count[3]) &&
                in[1].count[2] == in[2].count[2],
            SHAPES);
    return NULL;
}

static const char *check_operands(const ggml_tensor *node, pykls_translation *to) {
    pykls_step *step = &to->step;
    const pykls_view *out = &step->out, *in = step->in;
    switch (step->operation) {
    case PYKLS_PRODUCT:
        return product(to);
    case PYKLS_GET_ROWS:
        return is_list(&in[1]) ? use_weights(step) : SHAPES;
    case PYKLS_SET_ROWS:
        REQUIRE(holds(&in[0], PYKLS_F32) && is_list(&in[1]) && is_matrix(out), SHAPES);
        return holds(out, PYKLS_F16) ? NULL : "a cache that is not F16";
    default:
        REQUIRE(holds(out, PYKLS_F32) && holds(&in[0], PYKLS_F32), SHAPES);
    }
    switch (step->operation) {
    case PYKLS_ROTATE:
        return rotation(node, to);
    case PYKLS_ATTENTION:
        return attention(node, step);
    case PYKLS_ADD:
    case PYKLS_MULTIPLY:
    case PYKLS_SWIGLU:
        return holds(&in[1], PYKLS_F32) && in[1].count[0] == out->count[0] ? NULL : SHAPES;
    case PYKLS_RMS_NORM:
    case PYKLS_LAYER_NORM:
        return out->count[0] % PYKLS_WIDTH ? "rows whose length is no multiple of 8" : NULL;
    default:
        return NULL;
    }
}

void pykls_translate(const ggml_tensor *node, const char *name, pykls_translation *to) {
    static const char *const VIEWS[] = {"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "NONE"};
    static const struct {
        const char *name;
        pykls_operation operation;
    } KNOWN[] = {
        {"MUL_MAT", PYKLS_PRODUCT},   {"ADD", PYKLS_ADD},       {"MUL", PYKLS_MULTIPLY},
        {"RMS_NORM", PYKLS_RMS_NORM}, {"ROPE", PYKLS_ROTATE},   {"SET_ROWS", PYKLS_SET_ROWS},
        {"NORM", PYKLS_LAYER_NORM},   {"SWIGLU", PYKLS_SWIGLU}, {"FLASH_ATTN_EXT", PYKLS_ATTENTION},
        {"GET_ROWS", PYKLS_GET_ROWS}, {"GELU", PYKLS_GELU},     {"SCALE", PYKLS_SCALE},
    };
    to->refusal = NULL;
    to->has_step = false;
    to->preparation_kind = -1;
    if (!(node->flags & GGML_MUST_COMPUTE)) {
        return;
    }
    for (size_t i = 0; node->viewed && i < sizeof VIEWS / sizeof *VIEWS; i++) {
        if (strcmp(name, VIEWS[i]) == 0) {
            return;
        }
    }
    for (size_t i = 0; i < sizeof KNOWN / sizeof *KNOWN; i++) {
        if (name[0] == KNOWN[i].name[0] && strcmp(name, KNOWN[i].name) == 0) {
            to->step = (pykls_step){.operation = KNOWN[i].operation,
                                    .out = view_of(node),
                                    .factor = parameter(node, 0),
                                    .term = parameter(node, 1)};
            for (int source = 0; source < 4; source++) {
                to->step.in[source] = view_of(node->sources[source]);
            }
            to->refusal = check_operands(node, to);
            to->has_step = !to->refusal && pykls_items(&to->step) > 0;
            return;
        }
    }
    to->refusal = strcmp(name, "NONE") ? "this operation" : NULL;
}
