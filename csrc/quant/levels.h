// From a place on a grid to the nearest level, in forms that vectorise.

#ifndef PYKLS_LEVELS_H
#define PYKLS_LEVELS_H

#include "../cpu/simd.h"
#include "../elementary.h"
#include "layouts.h"

PYKLS_INLINE float inverse_of(float value) {
    return 1 / (value + (value == 0));
}

PYKLS_INLINE float nearest_integer(float place, float lowest, float highest) {
    return pykls_round(pykls_min(pykls_max(place, lowest), highest));
}

PYKLS_INLINE float nearest_nonlinear(float place) {
    float level = PYKLS_KVALUES_IQ4NL[0];
    for (int i = 1; i < PYKLS_IQ4NL_LEVELS; i++) {
        const float border = 0.5f * (float)(PYKLS_KVALUES_IQ4NL[i - 1] + PYKLS_KVALUES_IQ4NL[i]);
        level = place > border ? PYKLS_KVALUES_IQ4NL[i] : level;
    }
    return level;
}

#endif
