// The one place that asks what the CPU has. Every kernel is chosen by its answer.

#ifndef PYKLS_ISA_H
#define PYKLS_ISA_H

#if defined(__x86_64__) || defined(_M_X64)
#define PYKLS_HAS_AVX2 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define PYKLS_HAS_NEON 1
#endif

typedef enum { PYKLS_ISA_PORTABLE, PYKLS_ISA_AVX2, PYKLS_ISA_NEON, PYKLS_ISA_NONE } pykls_isa;

// The one of this name, or PYKLS_ISA_NONE if this CPU or build lacks it.
pykls_isa pykls_isa_named(const char *name);
// The one that pykls_kernels_use chose, or else the fastest.
pykls_isa pykls_isa_current(void);

#endif
