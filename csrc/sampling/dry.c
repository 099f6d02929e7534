#include "dry.h"

#include "../elementary.h"

// Its powers lie at least 128 floats apart, so no libm's error can make one pass for the next.
static const float COUNTING_BASE = 1 + 0x1p-16f;
// Those powers are floats up to here, so llama.cpp's own limit never decides a length.
enum { LONGEST = 1 << 22 };
static const double LOG_OF_2_TO_128 = 88.72284; // rounded up

float pykls_dry_counting_base(void) {
    return COUNTING_BASE;
}

void pykls_dry_begin(pykls_candidates *candidates) {
    for (size_t i = 0; i < candidates->size; i++) {
        pykls_candidate *each = &candidates->data[i];
        *each = (pykls_candidate){each->id, 0, each->logit};
    }
}

static double power(double base, uint32_t exponent) {
    double result = 1;
    for (; exponent; exponent /= 2, base *= base) {
        result *= exponent % 2 ? base : 1;
    }
    return result;
}

void pykls_dry_end(pykls_candidates *candidates, float multiplier, float base) {
    // As in llama.cpp, the power stops growing where it would outgrow a float.
    const double growth = base > 1 ? pykls_log(base) : 0;
    const double most = growth * LONGEST > LOG_OF_2_TO_128 ? LOG_OF_2_TO_128 / growth : LONGEST;
    for (size_t i = 0; i < candidates->size; i++) {
        pykls_candidate *each = &candidates->data[i];
        float logit = each->p;
        if (each->logit < 0) {
            const double excess = pykls_log(-each->logit) / pykls_log(COUNTING_BASE) + 0.5;
            logit -= (float)(multiplier * power(base, (uint32_t)(excess < most ? excess : most)));
        }
        *each = (pykls_candidate){each->id, logit, 0};
    }
}
