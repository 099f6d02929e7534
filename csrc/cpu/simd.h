// Macros that compile one plain C function for each instruction set, and pick a copy at run time.
//
// Its loops are written lane by lane, so the compiler vectorises them without reordering any sum,
// and all copies give the same bits. On ARM the portable copy is NEON already.

#ifndef PYKLS_SIMD_H
#define PYKLS_SIMD_H

#include "isa.h"

#if defined(__GNUC__) || defined(__clang__)
#define PYKLS_INLINE static inline __attribute__((always_inline))
#else
#define PYKLS_INLINE static inline
#endif

// GCC unrolls a short loop completely before it tries to vectorise it, and then often fails to.
#if defined(__GNUC__) && !defined(__clang__)
#define PYKLS_FOR(i, count) _Pragma("GCC unroll 4") for (int i = 0; i < (count); i++)
#define PYKLS_UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#else
#define PYKLS_FOR(i, count) for (int i = 0; i < (count); i++)
#define PYKLS_UNROLLED PYKLS_FOR
#endif

// Only functions so marked may use AVX2, so that the library still loads on a CPU without it.
#if defined(PYKLS_HAS_AVX2) && (defined(__GNUC__) || defined(__clang__))
#define PYKLS_AVX2 __attribute__((target("avx2")))
#define PYKLS_USES_AVX2() (pykls_isa_current() == PYKLS_ISA_AVX2)
#else
#define PYKLS_AVX2
#define PYKLS_USES_AVX2() 0
#endif

static inline float pykls_min(float a, float b) {
    return a < b ? a : b;
}

static inline float pykls_max(float a, float b) {
    return a > b ? a : b;
}

#endif
