// Exact mode's kernels for AVX-VNNI.

#include "../../cpu/simd.h"

#ifdef PYKLS_HAS_VNNI

#include <immintrin.h>
#include <math.h>

#ifndef PYKLS_FEATURES // which an emulation sets
#define PYKLS_FEATURES "avx2,f16c,avxvnni"
#endif

PYKLS_TARGET_BEGIN(PYKLS_FEATURES)

#define PYKLS_VECTORS_USE_VNNI
#include "../../cpu/vectors_avx2.h"

// Twelve sums in 16 registers.
enum { TILE_VECTORS = 2, TILE_TOKENS = 6, PAIRED_VECTORS = 0, PAIRED_TOKENS = 0 };
#define PAIRING_PAYS false

#include "simd_mul_mat.h"

// Only integer products gain from VNNI.
static void run(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch) {
    if (step->op == PYKLS_MUL_MAT) {
        mul_mat(step, first, end, scratch);
    } else {
        pykls_exact_avx2.run(step, first, end, scratch);
    }
}

PYKLS_TARGET_END

const pykls_exact_kernels pykls_exact_avx_vnni = {run};

#endif
