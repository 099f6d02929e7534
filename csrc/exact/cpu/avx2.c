// Exact mode's kernels for AVX2.

#include "../../cpu/simd.h"

#ifdef PYKLS_HAS_AVX2

#include <immintrin.h>
#include <math.h>

PYKLS_TARGET_BEGIN("avx2,f16c")

#include "../../cpu/vectors_avx2.h"

// Twelve sums in 16 registers.
enum { TILE_VECTORS = 2, TILE_TOKENS = 6, PAIRED_VECTORS = 2, PAIRED_TOKENS = 4 };
#define PAIRING_PAYS true

#include "simd_kernels.h"

PYKLS_TARGET_END

const pykls_exact_kernels pykls_exact_avx2 = {run};

#endif
