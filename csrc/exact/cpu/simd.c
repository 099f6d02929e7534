// The AVX2 or the NEON kernels, from one text.

#include "../../cpu/isa.h"

#if defined(PYKLS_HAS_AVX2) || defined(PYKLS_HAS_NEON)

#include <math.h>
#include <string.h>

#ifdef PYKLS_HAS_AVX2
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("avx2,f16c")
#endif
#endif

#ifdef __GNUC__
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#else
#define NOT_UNROLLED
#endif

#include "../arithmetic/attention.h"
#include "kernels.h"

#ifdef PYKLS_HAS_NEON
#include "../../cpu/vectors_neon.h"
#else
#include "../../cpu/vectors_avx2.h"
#endif

#include "simd_attention.h"

static void run(const pykls_step *step, int64_t first, int64_t end, uint8_t *scratch) {
    for (int64_t item = first; item < end; item++) {
        if (step->op == PYKLS_MUL_MAT) {
            mul_mat_panel(step, item, scratch);
        } else if (step->op == PYKLS_FLASH_ATTN_EXT) {
            flash_attn(step, item, (float *)scratch);
        } else {
            run_row(step, item);
        }
    }
}

#if defined(PYKLS_HAS_AVX2) && defined(__clang__)
#pragma clang attribute pop
#endif

const pykls_exact_kernels pykls_exact_simd = {run};

#endif
