#include <math.h>

#include "check.h"

static const float HALVES[] = {0.5f, 0.5f, 0.5f, 0.5f};

static void steps_to(pykls_filter *filter, const float *logits, const float *expected) {
    float filtered[4];
    CHECK(pykls_filter_step(filter, logits, filtered) == PYKLS_OK);
    for (size_t i = 0; i < 4; i++) {
        CHECK(filtered[i] == expected[i]);
    }
}

static void smooths_only_the_active_set(void) {
    pykls_filter *filter = pykls_filter_new(&(pykls_filter_settings){4, HALVES, 2, 0, false, NULL});
    steps_to(filter, (float[]){8, 1, 0, 0}, (float[]){8, 1, 0, 0});
    steps_to(filter, (float[]){0, 6, 2, 0}, (float[]){4, 6, 2, 0});
    // Token 0 is now neither the best logit nor the best estimate.
    steps_to(filter, (float[]){0, 0, 2, 0}, (float[]){0, 3, 2, 0});
    pykls_filter_free(filter);
}

static void clones_and_resets(void) {
    pykls_filter *filter = pykls_filter_new(&(pykls_filter_settings){4, HALVES, 0, 0, false, NULL});
    steps_to(filter, (float[]){2, 4, 6, 8}, (float[]){2, 4, 6, 8});
    pykls_filter *copy = pykls_filter_clone(filter);
    pykls_filter_reset(filter);
    steps_to(filter, (float[]){0, 0, 0, 0}, (float[]){0, 0, 0, 0});
    pykls_filter_free(filter);

    float unused[4];
    CHECK(pykls_filter_step(copy, (float[]){0, NAN, 0, 0}, unused) == PYKLS_BAD_LOGITS);
    steps_to(copy, (float[]){0, 0, 0, -INFINITY}, (float[]){1, 2, 3, -INFINITY});
    pykls_filter_free(copy);
}

static void refuses_bad_settings(void) {
    CHECK(!pykls_filter_new(NULL));
    CHECK(!pykls_filter_new(&(pykls_filter_settings){0, HALVES, 0, 0, false, NULL}));
    CHECK(!pykls_filter_new(&(pykls_filter_settings){4, HALVES, -1, 0, false, NULL}));
    CHECK(!pykls_filter_new(&(pykls_filter_settings){1, (float[]){NAN}, 0, 0, false, NULL}));
}

void test_filter(void) {
    smooths_only_the_active_set();
    clones_and_resets();
    refuses_bad_settings();
}
