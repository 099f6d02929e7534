// The speed of exact mode's matmuls on one x86 core, and its share of that core's peak.
//
//     make build/bench-kernels && build/bench-kernels avx512vnni
//
// The weights are in the cache. The peak is that of a loop which does nothing but multiply 16-bit
// integers. Winograd's inner product spares multiplications, so a kernel may pass it.

#define _POSIX_C_SOURCE 200809L

#include <immintrin.h>
#include <stdio.h>
#include <time.h>

#include "cpu/simd.h"
#include "exact/bench.h"

enum { LENGTH = 2048, WEIGHT_ROWS = 1024, ROUNDS = 40, CHAINS = 12, TURNS = 100000 };

static const int64_t BATCHES[] = {1, 2, 4, 8, 16, 256};
#define NAMED(type) {#type, PYKLS_##type}
static const struct {
    const char *name;
    int32_t type;
} TYPES[] = {NAMED(Q4_K), NAMED(Q6_K), NAMED(IQ4_XS), NAMED(IQ3_S),
             NAMED(Q4_0), NAMED(Q8_0), NAMED(IQ4_NL)};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

// Each gives the number of multiplications that it did.
#define MULTIPLY(attribute, name, vector, multiply)                                                \
    attribute static double name(void) {                                                           \
        vector chains[CHAINS] = {{0}};                                                             \
        for (int turn = 0; turn < TURNS; turn++) {                                                 \
            PYKLS_UNROLLED(i, CHAINS) {                                                            \
                chains[i] = multiply(chains[i], chains[i]);                                        \
                PYKLS_PIN(chains[i]);                                                              \
            }                                                                                      \
        }                                                                                          \
        return (double)TURNS * CHAINS * sizeof(vector) / sizeof(int16_t);                          \
    }
MULTIPLY(PYKLS_AVX2, multiply_256, __m256i, _mm256_madd_epi16)
MULTIPLY(PYKLS_AVX512, multiply_512, __m512i, _mm512_madd_epi16)

static double peak_of(double (*multiply)(void)) {
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = now(), count = multiply(), rate = count / (now() - start);
        best = rate > best ? rate : best;
    }
    return best;
}

static double rate_of(const pykls_engine *engine, int32_t type, int64_t tokens) {
    bench *on = open_bench(engine, 16 << 20);
    on->used = ALIGNMENT - (uintptr_t)on->base % ALIGNMENT;
    const pykls_view weights = random_tensor(on, type, LENGTH, WEIGHT_ROWS, 1);
    add_mul_mat(on, weights, random_tensor(on, PYKLS_F32, LENGTH, tokens, 1));
    engine->write(on->base, on->host, on->used);
    engine->run(engine, on->steps, on->count);
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const double start = now();
        engine->run(engine, &on->steps[on->count - 1], 1);
        const double rate = (double)(tokens * LENGTH * WEIGHT_ROWS) / (now() - start);
        best = rate > best ? rate : best;
    }
    engine->release(on->base);
    free(on);
    return best;
}

int main(int count, char **arguments) {
    const pykls_engine *engine = count == 2 ? pykls_cpu_engine(arguments[1]) : NULL;
    if (!engine || strncmp(engine->name, "avx", 3) != 0) {
        fputs("Name a set of x86 kernels that this CPU has, such as avx2.\n", stderr);
        return 1;
    }
    const double peak = peak_of(strstr(engine->name, "512") ? multiply_512 : multiply_256);
    printf("Billions of weights times tokens a second; the peak is %.0f.\n", peak / 1e9);
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++) {
        printf("%-7s", TYPES[i].name);
        for (size_t j = 0; j < sizeof BATCHES / sizeof *BATCHES; j++) {
            const double rate = rate_of(engine, TYPES[i].type, BATCHES[j]);
            printf(" %4d: %3.0f (%2.0f%%)", (int)BATCHES[j], rate / 1e9, 100 * rate / peak);
        }
        puts("");
    }
    return 0;
}
