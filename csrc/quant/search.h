// Chooses power-of-two scales for a tile, and then its levels under them.

#ifndef PYKLS_SEARCH_H
#define PYKLS_SEARCH_H

#include "layouts.h"

typedef struct {
    const pykls_layout *layout;
    const float *weights;
    const float *costs; // of each weight's squared error
    bool has_imatrix;
    // How the weights were quantized before.
    const pykls_layout *origin_layout;
    const pykls_tile *origin;
} pykls_problem;

void pykls_search(const pykls_problem *problem, pykls_tile *tile);

#endif
