// Exact mode's kernels for AVX-512 with VNNI.

#include "../../cpu/simd.h"

#ifdef PYKLS_HAS_VNNI

#include <immintrin.h>
#include <math.h>

#ifndef PYKLS_FEATURES // which an emulation sets
#define PYKLS_FEATURES "avx2,f16c,avx512f,avx512dq,avx512bw,avx512vl,avx512vnni"
#endif

PYKLS_TARGET_BEGIN(PYKLS_FEATURES)

#include "../../cpu/vectors_avx512.h"

// 24 sums in 32 registers.
enum { TILE_VECTORS = 4, TILE_TOKENS = 6, PAIRED_VECTORS = 2, PAIRED_TOKENS = 5 };
// AMD's processors have four ports for such vectors, of which two multiply. Intel's have two.
#define PAIRING_PAYS pykls_is_amd()

#include "simd_attention.h"
#include "simd_mul_mat.h"

// The other operations take too little of the time to be worth compiling again.
static void run(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch) {
    if (step->op == PYKLS_MUL_MAT) {
        mul_mat(step, first, end, scratch);
    } else if (step->op == PYKLS_FLASH_ATTN_EXT) {
        flash_attn(step, first, end, scratch);
    } else {
        pykls_exact_avx2.run(step, first, end, scratch);
    }
}

PYKLS_TARGET_END

const pykls_exact_kernels pykls_exact_avx512_vnni = {run};

#endif
