// Exact mode's kernels for NEON.

#include "../../cpu/simd.h"

#ifdef PYKLS_HAS_NEON

#include "../../cpu/vectors_neon.h"

// Six sums of four registers each, in 32 registers.
enum { TILE_VECTORS = 2, TILE_TOKENS = 3, PAIRED_VECTORS = 0, PAIRED_TOKENS = 0 };
#define PAIRING_PAYS false

#include "simd_kernels.h"

const pykls_exact_kernels pykls_exact_neon = {run};

#endif
