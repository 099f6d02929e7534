// What exact mode does before and after llama.cpp's DRY sampler. pykls.h says why.

#ifndef PYKLS_DRY_H
#define PYKLS_DRY_H

#include "../pykls.h"

// Moves each logit to `p`, which no sampler before the picker uses, and leaves 0 in its place.
void pykls_dry_begin(pykls_candidates *candidates);
// Puts the logits back, less their penalties. `base` is at least 1.
void pykls_dry_end(pykls_candidates *candidates, float multiplier, float base);

#endif
