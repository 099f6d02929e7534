#include "isa.h"

#include <string.h>

#include "../pykls.h"

#ifdef _MSC_VER
#include <intrin.h>
#endif

static const char *const NAMES[] = {"portable", "avx2", "neon"};
static pykls_isa chosen = PYKLS_ISA_NONE;

static pykls_isa fastest(void) {
#if defined(PYKLS_HAS_AVX2) && defined(_MSC_VER)
    enum { OS_SAVES_REGISTERS = 1 << 27, AVX2 = 1 << 5, YMM_STATE = 6 };
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    const bool has_avx = (basic[2] & OS_SAVES_REGISTERS) && (_xgetbv(0) & YMM_STATE) == YMM_STATE;
    return has_avx && (extended[1] & AVX2) ? PYKLS_ISA_AVX2 : PYKLS_ISA_PORTABLE;
#elif defined(PYKLS_HAS_AVX2)
    return __builtin_cpu_supports("avx2") ? PYKLS_ISA_AVX2 : PYKLS_ISA_PORTABLE;
#elif defined(PYKLS_HAS_NEON)
    return PYKLS_ISA_NEON;
#else
    return PYKLS_ISA_PORTABLE;
#endif
}

pykls_isa pykls_isa_named(const char *name) {
    if (strcmp(name, NAMES[fastest()]) == 0) {
        return fastest();
    }
    return strcmp(name, NAMES[PYKLS_ISA_PORTABLE]) == 0 ? PYKLS_ISA_PORTABLE : PYKLS_ISA_NONE;
}

pykls_isa pykls_isa_current(void) {
    return chosen == PYKLS_ISA_NONE ? fastest() : chosen;
}

pykls_status pykls_kernels_use(const char *name) {
    const pykls_isa isa = name ? pykls_isa_named(name) : fastest();
    if (isa == PYKLS_ISA_NONE) {
        return PYKLS_BAD_ARGUMENT;
    }
    chosen = isa;
    return PYKLS_OK;
}

const char *pykls_kernels_name(void) {
    return NAMES[pykls_isa_current()];
}
