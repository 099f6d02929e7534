// The llama_sampler, under a stand-in for the few lines of llama.cpp that call its hooks.

#include <math.h>
#include <string.h>

#include "check.h"

typedef struct {
    const char *(*name)(const pykls_llama_sampler *);
    void (*accept)(pykls_llama_sampler *, int32_t);
    void (*apply)(pykls_llama_sampler *, pykls_candidates *);
    void (*reset)(pykls_llama_sampler *);
    pykls_llama_sampler *(*clone)(const pykls_llama_sampler *);
    void (*free)(pykls_llama_sampler *);
} sampler_i;

struct pykls_llama_sampler {
    const sampler_i *iface;
    void *ctx;
};

static pykls_llama_sampler *host_init(const void *iface, void *ctx) {
    pykls_llama_sampler *sampler = malloc(sizeof *sampler);
    *sampler = (pykls_llama_sampler){iface, ctx};
    return sampler;
}

static void apply_and_pick_best(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    sampler->iface->apply(sampler, candidates);
    candidates->selected = 0;
    for (size_t i = 1; i < candidates->size; i++) {
        if (candidates->data[i].logit > candidates->data[candidates->selected].logit) {
            candidates->selected = (int64_t)i;
        }
    }
}

static void host_accept(pykls_llama_sampler *sampler, int32_t token) {
    if (sampler->iface->accept) {
        sampler->iface->accept(sampler, token);
    }
}

static void host_free(pykls_llama_sampler *sampler) {
    sampler->iface->free(sampler);
    free(sampler);
}

static const pykls_host HOST = {host_init, apply_and_pick_best, host_accept};

enum { MOST_TOKENS = 50257, ANCHORS = 37, RANK = 19, WIDTH = 70 };

// Weights of either sign at full size, and widths that no kernel's step divides.
static const pykls_matrix_gain *random_matrix_gain(int32_t n_vocab) {
    static int32_t anchors[ANCHORS];
    static int8_t weights[WIDTH * ANCHORS];
    static int16_t bias[MOST_TOKENS];
    static float numbers[MOST_TOKENS + WIDTH];
    static pykls_matrix_gain gain;
    uint64_t random = 5;
    for (size_t i = 0; i < MOST_TOKENS; i++) {
        anchors[i % ANCHORS] = (int32_t)(next_random(&random) % (uint32_t)n_vocab);
        weights[i % sizeof weights] = (int8_t)((int)(next_random(&random) % 256) - 128);
        bias[i] = (int16_t)(next_random(&random) % 100);
        numbers[i] = (float)(next_random(&random) % 1000) * 2e-6f;
    }
    // Each row of the output matrix starts one number after the last.
    gain = (pykls_matrix_gain){ANCHORS, RANK,    WIDTH,   anchors,       numbers, weights,
                               numbers, weights, numbers, bias,          0.01f,   0.1f,
                               0.2f,    4,       numbers, sizeof(float), NULL};
    return &gain;
}

// A negative `active` asks for a matrix gain.
static pykls_llama_sampler *new_sampler(int32_t n_vocab, int32_t active) {
    float *gains = malloc((size_t)n_vocab * sizeof *gains);
    for (int32_t token = 0; token < n_vocab; token++) {
        gains[token] = 0.3f + 0.1f * (float)(token % 7);
    }
    pykls_filter *filter = pykls_filter_new(&(pykls_filter_settings){
        n_vocab, gains, abs(active), 1, true, active < 0 ? random_matrix_gain(n_vocab) : NULL});
    pykls_llama_sampler *sampler = pykls_sampler_new(&HOST, n_vocab, filter, true);
    CHECK(sampler);
    pykls_filter_free(filter);
    free(gains);
    return sampler;
}

static uint64_t mix(uint64_t digest, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        digest = (digest ^ ((const unsigned char *)data)[i]) * 0x100000001B3u;
    }
    return digest;
}

// A sampler that shortens the list must pick what its unshortened clone picks.
static uint64_t run(int32_t n_vocab, int32_t active, uint64_t digest) {
    pykls_llama_sampler *whole = new_sampler(n_vocab, active);
    pykls_llama_sampler *shortening = whole->iface->clone(whole);
    pykls_sampler_shortlist(shortening, 5);
    float *logits = malloc((size_t)n_vocab * sizeof *logits);
    pykls_candidates candidates = {.data = malloc((size_t)n_vocab * sizeof(pykls_candidate))};
    uint64_t random = (uint64_t)n_vocab;
    for (int step = 0; step < 12; step++) {
        const uint32_t levels = step % 3 ? 1 << 20 : 8; // few levels make ties
        for (int32_t token = 0; token < n_vocab; token++) {
            logits[token] = 40.0f * (float)(next_random(&random) % levels) / (float)levels - 25;
            if (token > 0 && next_random(&random) % 16 == 0) {
                logits[token] = -INFINITY;
            }
        }
        int32_t expected, picked;
        pykls_candidates_fill(&candidates, logits, n_vocab);
        CHECK(pykls_chain_draw(&HOST, whole, whole, &candidates, &expected) == PYKLS_OK);
        digest = mix(digest, candidates.data, candidates.size * sizeof *candidates.data);
        pykls_candidates_fill(&candidates, logits, n_vocab);
        CHECK(pykls_chain_draw(&HOST, shortening, shortening, &candidates, &picked) == PYKLS_OK);
        CHECK(picked == expected);

        const double entropy = pykls_sampler_entropy(whole);
        digest = mix(digest, &entropy, sizeof entropy);
    }
    free(candidates.data);
    free(logits);
    host_free(shortening);
    host_free(whole);
    return digest;
}

uint64_t sampler_digest(void) {
    const int32_t sizes[] = {1, 2, 63, 64, 65, 2048, 2113, MOST_TOKENS},
                  actives[] = {0, 1, 7, 1024, -1, -512};
    uint64_t digest = 0xCBF29CE484222325u;
    for (size_t size = 0; size < sizeof sizes / sizeof *sizes; size++) {
        for (size_t active = 0; active < sizeof actives / sizeof *actives; active++) {
            digest = run(sizes[size], actives[active], digest);
        }
    }
    return digest;
}

static pykls_status draw(pykls_llama_sampler *sampler, const float *logits) {
    pykls_candidate data[4];
    pykls_candidates candidates = {.data = data};
    int32_t token;
    pykls_candidates_fill(&candidates, logits, 4);
    return pykls_chain_draw(&HOST, sampler, sampler, &candidates, &token);
}

void test_sampler(void) {
    pykls_llama_sampler *sampler = new_sampler(4, 2);
    CHECK(strcmp(sampler->iface->name(sampler), "pykls") == 0);
    CHECK(draw(sampler, (float[]){3, 3, 3, 3}) == PYKLS_OK);
    CHECK(fabs(pykls_sampler_entropy(sampler) - log(4)) < 1e-6);

    CHECK(draw(sampler, (float[]){NAN, NAN, NAN, NAN}) == PYKLS_BAD_LOGITS);
    CHECK(draw(sampler, (float[]){-INFINITY, -INFINITY, -INFINITY, -INFINITY}) == PYKLS_NO_TOKEN);
    sampler->iface->reset(sampler);
    host_free(sampler);

    CHECK(!pykls_sampler_new(&HOST, 0, NULL, false));
}
