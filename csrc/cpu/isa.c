#include "isa.h"

#include <string.h>

#include "../pykls.h"

#ifdef _MSC_VER
#include <intrin.h>
typedef volatile unsigned shared_bits;
#else
typedef _Atomic unsigned shared_bits;
#endif

#if defined(PYKLS_HAS_AVX2) && !defined(_MSC_VER)
#include <cpuid.h>
#endif

#define BIT(number) (1u << (number))

static const char *const NAMES[] = {"portable", "avx2", "avxvnni", "avx512vnni", "neon"};
static pykls_isa chosen = PYKLS_ISA_NONE;

enum { FMA = 12, OSXSAVE = 27, AVX = 28, F16C = 29 }; // bits of leaf 1's ecx
enum { AVX2 = 5, AVX512F = 16, AVX512DQ = 17, AVX512BW = 30, AVX512VL = 31 }; // leaf 7's ebx
enum { AVX512_VNNI = 11, AVX_VNNI = 4, AVX512_BF16 = 5 }; // leaf 7's ecx, and its second eax
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

unsigned pykls_isa_sets_of(pykls_cpuid cpu) {
    unsigned sets = BIT(PYKLS_ISA_PORTABLE);
    if (!has_all(cpu.leaf1_ecx, BIT(AVX) | BIT(F16C) | BIT(FMA)) ||
        !has_all(cpu.leaf7_ebx, BIT(AVX2)) || !has_all(cpu.xcr0, YMM_STATE)) {
        return sets;
    }
    sets |= BIT(PYKLS_ISA_AVX2);
    if (has_all(cpu.leaf7_1_eax, BIT(AVX_VNNI))) {
        sets |= BIT(PYKLS_ISA_AVX_VNNI);
    }
    if (has_all(cpu.leaf7_ebx, BIT(AVX512F) | BIT(AVX512DQ) | BIT(AVX512BW) | BIT(AVX512VL)) &&
        has_all(cpu.leaf7_ecx, BIT(AVX512_VNNI)) && has_all(cpu.xcr0, ZMM_STATE)) {
        sets |= BIT(PYKLS_ISA_AVX512_VNNI);
    }
    return sets;
}

#ifdef PYKLS_HAS_AVX2

typedef struct {
    unsigned eax, ebx, ecx, edx;
} registers;

static registers read_leaf(int leaf, int subleaf) {
    registers found;
#ifdef _MSC_VER
    __cpuidex((int *)&found, leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, found.eax, found.ebx, found.ecx, found.edx);
#endif
    return found;
}

static unsigned read_xcr0(void) {
#ifdef _MSC_VER
    return (unsigned)_xgetbv(0);
#else
    unsigned low;
    __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
    return low;
#endif
}

static unsigned detect(void) {
    pykls_cpuid cpu = {.leaf1_ecx = read_leaf(1, 0).ecx};
    if (read_leaf(0, 0).eax >= 7 && has_all(cpu.leaf1_ecx, BIT(OSXSAVE))) {
        const registers leaf7 = read_leaf(7, 0);
        cpu.leaf7_ebx = leaf7.ebx;
        cpu.leaf7_ecx = leaf7.ecx;
        cpu.leaf7_1_eax = leaf7.eax >= 1 ? read_leaf(7, 1).eax : 0;
        cpu.xcr0 = read_xcr0();
    }
#ifdef PYKLS_HAS_VNNI
    return pykls_isa_sets_of(cpu);
#else
    return pykls_isa_sets_of(cpu) & (BIT(PYKLS_ISA_PORTABLE) | BIT(PYKLS_ISA_AVX2));
#endif
}

#else

static unsigned detect(void) {
#ifdef PYKLS_HAS_NEON
    return BIT(PYKLS_ISA_PORTABLE) | BIT(PYKLS_ISA_NEON);
#else
    return BIT(PYKLS_ISA_PORTABLE);
#endif
}

#endif

// Asks once, because a hypervisor takes microseconds to answer.
static bool is_usable(int isa) {
    static shared_bits sets;
    if (!sets) {
        sets = detect();
    }
    return has_all(sets, BIT(isa));
}

static pykls_isa fastest(void) {
    int isa = PYKLS_ISA_NONE - 1;
    while (!is_usable(isa)) {
        isa--;
    }
    return (pykls_isa)isa;
}

pykls_isa pykls_isa_named(const char *name) {
    int isa = 0;
    while (isa < PYKLS_ISA_NONE && !(is_usable(isa) && strcmp(name, NAMES[isa]) == 0)) {
        isa++;
    }
    return (pykls_isa)isa;
}

pykls_isa pykls_isa_current(void) {
    return chosen == PYKLS_ISA_NONE ? fastest() : chosen;
}

bool pykls_is_amd(void) {
#ifdef PYKLS_HAS_AVX2
    static shared_bits vendor;
    if (!vendor) {
        vendor = read_leaf(0, 0).ebx;
    }
    return vendor == 0x68747541; // "Auth", of "AuthenticAMD"
#else
    return false;
#endif
}

bool pykls_has_bf16(void) {
#ifdef PYKLS_HAS_AVX2
    static shared_bits leaf; // with its top bit set, once it has been read
    if (pykls_isa_current() == PYKLS_ISA_AVX512_VNNI) {
        leaf = leaf ? leaf : read_leaf(7, 1).eax | BIT(31);
        return has_all(leaf, BIT(AVX512_BF16));
    }
#endif
    return false;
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

const char *pykls_kernels_usable(size_t index) {
    for (int isa = 0; isa < PYKLS_ISA_NONE; isa++) {
        if (is_usable(isa) && index-- == 0) {
            return NAMES[isa];
        }
    }
    return NULL;
}
