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
#ifdef __GNUC__
#define PYKLS_NOT_UNROLLED _Pragma("GCC unroll 1")
#else
#define PYKLS_NOT_UNROLLED
#endif

// Only functions so marked may use AVX2, so that the library still loads on a CPU without it.
#if defined(PYKLS_HAS_AVX2) && (defined(__GNUC__) || defined(__clang__))
#define PYKLS_AVX2 __attribute__((target("avx2")))
#define PYKLS_USES_AVX2() pykls_isa_includes_avx2(pykls_isa_current())
#else
#define PYKLS_AVX2
#define PYKLS_USES_AVX2() 0
#endif

#if defined(PYKLS_HAS_VNNI) && defined(__GNUC__)
#define PYKLS_AVX512 __attribute__((target("avx2,avx512f,avx512dq,avx512bw,avx512vl")))
#else
#define PYKLS_AVX512
#endif

// Makes the compiler have an x86 vector in a register at this point. GCC otherwise gathers a tile's
// products before it adds any, and runs out of registers.
#if defined(PYKLS_HAS_AVX2) && defined(__GNUC__)
#define PYKLS_PIN(vector) __asm__ volatile("" : "+v"(vector))
#else
#define PYKLS_PIN(vector) ((void)0)
#endif

// To GCC, __m256i has 64-bit lanes, and a running sum of that type is copied at every addition.
#ifdef __GNUC__
#define PYKLS_I32_LANES(plain) int32_t __attribute__((vector_size(sizeof(plain))))
#define PYKLS_AS(type, vector) ((type)(vector))
#else
#define PYKLS_I32_LANES(plain) plain
#define PYKLS_AS(type, vector) (vector)
#endif

// Every function between these two may use the features. MSVC lets any function use any.
#define PYKLS_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define PYKLS_TARGET_BEGIN(features)                                                               \
    PYKLS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PYKLS_TARGET_END PYKLS_PRAGMA(clang attribute pop)
#elif defined(__GNUC__)
#define PYKLS_TARGET_BEGIN(features)                                                               \
    PYKLS_PRAGMA(GCC push_options) PYKLS_PRAGMA(GCC target(features))
#define PYKLS_TARGET_END PYKLS_PRAGMA(GCC pop_options)
#else
#define PYKLS_TARGET_BEGIN(features)
#define PYKLS_TARGET_END
#endif

static inline float pykls_min(float a, float b) {
    return a < b ? a : b;
}

static inline float pykls_max(float a, float b) {
    return a > b ? a : b;
}

#endif
