// Which sets of kernels a CPU is given, by the words that its CPUID and XCR0 hold.

#include "check.h"
#include "cpu/isa.h"

enum {
    PORTABLE = 1 << PYKLS_ISA_PORTABLE,
    AVX2 = PORTABLE | 1 << PYKLS_ISA_AVX2,
    AVX_VNNI = AVX2 | 1 << PYKLS_ISA_AVX_VNNI,
    AVX512_VNNI = AVX2 | 1 << PYKLS_ISA_AVX512_VNNI,
};

static unsigned sets_of(unsigned leaf7_ebx, unsigned leaf7_ecx, unsigned leaf7_1_eax,
                        unsigned xcr0) {
    return pykls_isa_sets_of((pykls_cpuid){0x38001000, leaf7_ebx, leaf7_ecx, leaf7_1_eax, xcr0});
}

void test_isa(void) {
    const unsigned avx2 = 0x20, avx512 = 0xc0030020, vnni = 0x800, avx_vnni = 0x10;
    CHECK(sets_of(0, 0, 0, 0x07) == PORTABLE);
    CHECK(sets_of(avx2, 0, 0, 0x07) == AVX2);
    CHECK(sets_of(avx2, 0, avx_vnni, 0x07) == AVX_VNNI);
    CHECK(sets_of(avx512, 0, 0, 0xe7) == AVX2);
    CHECK(sets_of(avx512, vnni, 0, 0xe7) == AVX512_VNNI);
    CHECK(sets_of(avx512, vnni, avx_vnni, 0xe7) == (AVX512_VNNI | AVX_VNNI));
    // A system that does not save the registers, and a hypervisor that hides F16C or FMA.
    CHECK(sets_of(avx512, vnni, avx_vnni, 0x07) == AVX_VNNI);
    CHECK(sets_of(avx512, vnni, avx_vnni, 0x03) == PORTABLE);
    CHECK(pykls_isa_sets_of((pykls_cpuid){0x18001000, avx2, 0, 0, 0x07}) == PORTABLE);
    CHECK(pykls_isa_sets_of((pykls_cpuid){0x38000000, avx2, 0, 0, 0x07}) == PORTABLE);

    CHECK(pykls_isa_includes_avx2(PYKLS_ISA_AVX_VNNI) &&
          pykls_isa_includes_avx2(PYKLS_ISA_AVX512_VNNI));
    CHECK(!pykls_isa_includes_avx2(PYKLS_ISA_PORTABLE) && !pykls_isa_includes_avx2(PYKLS_ISA_NEON));
}
