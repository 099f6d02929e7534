// Exact mode's way to pick a token. llama.cpp's own rests on libm and on the C++ library's sort.

#ifndef PYKLS_PICKER_H
#define PYKLS_PICKER_H

#include "../pykls.h"

typedef struct {
    pykls_sampling_params params;
    uint64_t random;
    double mu; // mirostat's limit on surprise, in bits
} pykls_picker;

// Reorders the candidates, and leaves `selected` at -1 if none can be picked.
void pykls_pick(pykls_picker *picker, pykls_candidates *candidates);

#endif
