// Exact mode's operations, once for each instruction set.

#ifndef PYKLS_EXACT_KERNELS_H
#define PYKLS_EXACT_KERNELS_H

#include "../step.h"

// Runs the items from `first` up to `end`. The scratch memory is aligned, and the thread's own.
typedef struct {
    void (*run)(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch);
} pykls_exact_kernels;

extern const pykls_exact_kernels pykls_exact_portable, pykls_exact_simd;

// A row of quantized weights as the integers, scales and offsets of docs/exact.md.
typedef struct {
    int16_t *integers; // in the order of the activations' codes
    float *scales, *offsets;
} pykls_unpacked;

static inline int64_t pykls_unpacked_bytes(int64_t length) {
    return 2 * length + 4 * (PYKLS_GROUPS(length, 32) + PYKLS_GROUPS(length, 16));
}

static inline pykls_unpacked pykls_unpacked_at(uint8_t *scratch, int64_t row, int64_t length) {
    int16_t *integers = (int16_t *)(scratch + row * pykls_unpacked_bytes(length));
    float *scales = (float *)(integers + length);
    return (pykls_unpacked){integers, scales, scales + PYKLS_GROUPS(length, 32)};
}

static inline size_t pykls_scratch_bytes(const pykls_step *step) {
    if (step->op == PYKLS_MUL_MAT) {
        return (size_t)(PYKLS_PANEL * pykls_unpacked_bytes(step->src[0].ne[0]));
    }
    // A score and a number for each cell.
    return step->op == PYKLS_FLASH_ATTN_EXT ? 8 * (size_t)(step->src[3].ne[0] + PYKLS_WIDTH) : 0;
}

#endif
