// Chooses among the kernels at run time.

#include "kernels.h"

#include <string.h>

#include "../pykls.h"

#if defined(PYKLS_HAS_AVX2) && defined(_MSC_VER)
#include <intrin.h>

static bool cpu_has_avx2(void) {
    enum { OS_SAVES_REGISTERS = 1 << 27, AVX2 = 1 << 5, YMM_STATE = 6 };
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    return (basic[2] & OS_SAVES_REGISTERS) && (extended[1] & AVX2) &&
           (_xgetbv(0) & YMM_STATE) == YMM_STATE;
}
#elif defined(PYKLS_HAS_AVX2)
static bool cpu_has_avx2(void) {
    return __builtin_cpu_supports("avx2");
}
#endif

static const pykls_kernels *chosen;

const pykls_kernels *pykls_kernels_fastest(void) {
#if defined(PYKLS_HAS_AVX2)
    return cpu_has_avx2() ? &pykls_kernels_avx2 : &pykls_kernels_portable;
#elif defined(PYKLS_HAS_NEON)
    return &pykls_kernels_neon;
#else
    return &pykls_kernels_portable;
#endif
}

const pykls_kernels *pykls_kernels_current(void) {
    return chosen ? chosen : pykls_kernels_fastest();
}

pykls_status pykls_kernels_use(const char *name) {
    if (!name || strcmp(name, pykls_kernels_fastest()->name) == 0) {
        chosen = pykls_kernels_fastest();
    } else if (strcmp(name, pykls_kernels_portable.name) == 0) {
        chosen = &pykls_kernels_portable;
    } else {
        return PYKLS_BAD_ARGUMENT;
    }
    return PYKLS_OK;
}

const char *pykls_kernels_name(void) {
    return pykls_kernels_current()->name;
}
