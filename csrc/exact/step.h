// What an engine runs: a list of steps, each one operation on tensors in the engine's own memory.
// docs/exact.md defines every bit of their results.

#ifndef PYKLS_STEP_H
#define PYKLS_STEP_H

#include "../pykls.h"
#include "../quant/layouts.h"

enum {
    PYKLS_WIDTH = 8,  // the lanes of every sum of floats
    PYKLS_CHUNK = 32, // a lane takes four neighbours from each chunk of an integer sum
    PYKLS_PANEL = 16, // the rows of weights in one item of a matmul
    PYKLS_MAX_CODE = 16383,
    PYKLS_I32 = 26,
    PYKLS_I64 = 27,
};

typedef enum {
    PYKLS_GET_ROWS, // weights, row numbers
    PYKLS_SET_ROWS, // values, row numbers
    PYKLS_ADD,      // the second operand's rows repeat
    PYKLS_MUL,
    PYKLS_SCALE,
    PYKLS_RMS_NORM,
    PYKLS_NORM,
    PYKLS_GELU,
    PYKLS_SWIGLU,         // gates, values
    PYKLS_ROPE_CACHE,     // positions, and perhaps freq_factors; gives each pair's cosine and sine
    PYKLS_ROPE,           // heads, RoPE cache
    PYKLS_QUANTIZE,       // gives a row of activations for each row of floats
    PYKLS_MUL_MAT,        // weights; activations, or floats if the weights are
    PYKLS_FLASH_ATTN_EXT, // queries, keys, values, mask, and perhaps the row of each cell
} pykls_op;

// The elements of a row lie side by side, so nb[0] is not used.
typedef struct {
    uint8_t *data;
    int32_t type;
    int64_t ne[4], nb[4];
} pykls_view;

typedef struct {
    pykls_op op;
    pykls_view dst, src[5];
    float factor;        // a scale; in a norm, epsilon
    float term;          // what SCALE adds; for ROPE_CACHE, freq_base
    bool is_neox;        // ROPE pairs the halves of a head, and not neighbours
    pykls_layout layout; // of quantized weights
} pykls_step;

PYKLS_SHARED int64_t pykls_nrows(const pykls_view *view) {
    return view->ne[1] * view->ne[2] * view->ne[3];
}

PYKLS_SHARED uint8_t *pykls_at(const pykls_view *view, int64_t i1, int64_t i2, int64_t i3) {
    return view->data + i1 * view->nb[1] + i2 * view->nb[2] + i3 * view->nb[3];
}

typedef struct {
    int64_t i1, i2, i3;
} pykls_place;

PYKLS_SHARED pykls_place pykls_place_of(const pykls_view *view, int64_t row) {
    pykls_place place = {row, 0, 0};
    if (row >= view->ne[1]) {
        place.i1 = row % view->ne[1];
        place.i2 = row / view->ne[1] % view->ne[2];
        place.i3 = row / view->ne[1] / view->ne[2];
    }
    return place;
}

PYKLS_SHARED uint8_t *pykls_row(const pykls_view *view, int64_t row) {
    const pykls_place place = pykls_place_of(view, row);
    return pykls_at(view, place.i1, place.i2, place.i3);
}

PYKLS_SHARED bool pykls_is_float(int32_t type) {
    return type == PYKLS_F32 || type == PYKLS_F16 || type == PYKLS_BF16;
}

// A row of activations. In each chunk the even codes come first, which spares SIMD code a shuffle.
typedef struct {
    int16_t *codes;
    float *sums16, *sums32; // of the codes in each group of that length, padded with zeros
    float *unit;
} pykls_activations;

#define PYKLS_GROUPS(length, group) (((length) / (group) + PYKLS_WIDTH - 1) & -PYKLS_WIDTH)
#define PYKLS_ACTIVATION_BYTES(length)                                                             \
    (2 * (length) + 4 * (PYKLS_GROUPS(length, 16) + PYKLS_GROUPS(length, 32) + PYKLS_WIDTH))

PYKLS_SHARED pykls_activations pykls_activations_at(uint8_t *row, int64_t length) {
    pykls_activations parts;
    parts.codes = (int16_t *)row;
    parts.sums16 = (float *)(parts.codes + length);
    parts.sums32 = parts.sums16 + PYKLS_GROUPS(length, 16);
    parts.unit = parts.sums32 + PYKLS_GROUPS(length, 32);
    return parts;
}

// A step falls into items, which may run in any order or at once.
static inline int64_t pykls_items(const pykls_step *step) {
    const bool by_input = step->op == PYKLS_SET_ROWS;
    const pykls_view *view = by_input ? &step->src[0] : &step->dst;
    const int64_t rows = view->ne[1] * view->ne[2] * view->ne[3];
    const int64_t panels = (step->dst.ne[0] + PYKLS_PANEL - 1) / PYKLS_PANEL;
    return step->op == PYKLS_MUL_MAT && rows ? panels : rows;
}

#endif
