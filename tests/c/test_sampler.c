// The scanner of logits, before a stand-in for llama.cpp's samplers.

#include <math.h>

#include "check.h"

static void pick_best(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    (void)sampler;
    candidates->selected = 0;
    for (size_t i = 1; i < candidates->size; i++) {
        if (candidates->data[i].logit > candidates->data[candidates->selected].logit) {
            candidates->selected = (int64_t)i;
        }
    }
}

static void accept_any(pykls_llama_sampler *sampler, int32_t token) {
    (void)sampler, (void)token;
}

static const pykls_host HOST = {NULL, pick_best, accept_any};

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
static pykls_scanner *new_scanner(int32_t n_vocab, int32_t active) {
    float *gains = malloc((size_t)n_vocab * sizeof *gains);
    for (int32_t token = 0; token < n_vocab; token++) {
        gains[token] = 0.3f + 0.1f * (float)(token % 7);
    }
    pykls_filter *filter = pykls_filter_new(&(pykls_filter_settings){
        n_vocab, gains, abs(active), 1, true, active < 0 ? random_matrix_gain(n_vocab) : NULL});
    pykls_scanner *scanner = pykls_scanner_new(n_vocab, filter, true);
    CHECK(scanner);
    pykls_filter_free(filter);
    free(gains);
    return scanner;
}

static uint64_t mix(uint64_t digest, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        digest = (digest ^ ((const unsigned char *)data)[i]) * 0x100000001B3u;
    }
    return digest;
}

// A shortened list must give the same pick as the whole one.
static uint64_t run(int32_t n_vocab, int32_t active, uint64_t digest) {
    pykls_scanner *whole = new_scanner(n_vocab, active), *shortening = new_scanner(n_vocab, active);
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
        const double entropy = pykls_scanner_fill(whole, logits, 0, &candidates);
        CHECK(pykls_chain_draw(&HOST, NULL, NULL, &candidates, &expected) == PYKLS_OK);
        digest = mix(digest, candidates.data, candidates.size * sizeof *candidates.data);
        pykls_scanner_fill(shortening, logits, 5, &candidates);
        CHECK(pykls_chain_draw(&HOST, NULL, NULL, &candidates, &picked) == PYKLS_OK);
        CHECK(picked == expected);
        digest = mix(digest, &entropy, sizeof entropy);
    }
    free(candidates.data);
    free(logits);
    pykls_scanner_free(shortening);
    pykls_scanner_free(whole);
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

static pykls_status draw(pykls_scanner *scanner, const float *logits, double entropy) {
    pykls_candidate data[4];
    pykls_candidates candidates = {.data = data};
    int32_t token;
    CHECK(fabs(pykls_scanner_fill(scanner, logits, 2, &candidates) - entropy) < 1e-6);
    return pykls_chain_draw(&HOST, NULL, NULL, &candidates, &token);
}

void test_sampler(void) {
    pykls_scanner *scanner = new_scanner(4, 2);
    CHECK(draw(scanner, (float[]){3, 3, 3, 3}, log(4)) == PYKLS_OK);
    CHECK(draw(scanner, (float[]){NAN, NAN, NAN, NAN}, 0) == PYKLS_BAD_LOGITS);
    CHECK(draw(scanner, (float[]){-INFINITY, -INFINITY, -INFINITY, -INFINITY}, 0) ==
          PYKLS_NO_TOKEN);
    pykls_scanner_free(scanner);

    CHECK(!pykls_scanner_new(0, NULL, false));
}
