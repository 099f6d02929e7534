// The one place that asks what the CPU has. Every kernel is chosen by its answer.

#ifndef PYKLS_ISA_H
#define PYKLS_ISA_H

#include <stdbool.h>

#if defined(__x86_64__) || defined(_M_X64)
#define PYKLS_HAS_AVX2 1
// Older compilers lack the intrinsics. Apple's numbers run ahead of clang's.
#if defined(__clang__) ? __clang_major__ >= 14 : __GNUC__ >= 11 || _MSC_VER >= 1930
#define PYKLS_HAS_VNNI 1
#endif
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PYKLS_HAS_NEON 1
#endif

// Of those that one CPU can have, the faster come later.
typedef enum {
    PYKLS_ISA_PORTABLE,
    PYKLS_ISA_AVX2,
    PYKLS_ISA_AVX_VNNI,
    PYKLS_ISA_AVX512_VNNI,
    PYKLS_ISA_NEON,
    PYKLS_ISA_NONE,
} pykls_isa;

// The one of this name, or PYKLS_ISA_NONE if this CPU or build lacks it.
pykls_isa pykls_isa_named(const char *name);
// The one that pykls_kernels_use chose, or else the fastest.
pykls_isa pykls_isa_current(void);

bool pykls_is_amd(void);

// What an x86 CPU says of itself.
typedef struct {
    unsigned leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_1_eax;
    unsigned xcr0; // the registers that the system saves
} pykls_cpuid;

// A bit for each pykls_isa that such a CPU runs.
unsigned pykls_isa_sets_of(pykls_cpuid cpu);

static inline bool pykls_isa_includes_avx2(pykls_isa isa) {
    return isa >= PYKLS_ISA_AVX2 && isa <= PYKLS_ISA_AVX512_VNNI;
}

#endif
