// One step's logits, read once into a compact copy that the filter and the monitor share.

#ifndef PYKLS_SCAN_H
#define PYKLS_SCAN_H

#include "../pykls.h"
#include "kernels.h"
#include "rank.h"

typedef struct {
    const pykls_kernels *kernels;
    size_t n_vocab;
    size_t groups;
    float *logits; // padded with -inf to whole groups
    float *peaks;  // the largest logit of each group
    pykls_rank *ranks;
    float mean; // of the unmasked logits, as they were read
} pykls_scan;

// `scan` must be released even when this fails.
pykls_status pykls_scan_init(pykls_scan *scan, int32_t n_vocab);
void pykls_scan_release(pykls_scan *scan);

pykls_status pykls_scan_read(pykls_scan *scan, const float *logits);
// Must follow any change to the group's logits.
void pykls_scan_refresh(pykls_scan *scan, size_t group);
// Puts the best `wanted` unmasked tokens in `ranks`, the least of them last, and returns how many
// there are.
size_t pykls_scan_best(pykls_scan *scan, size_t wanted);
// Of the softmax of the logits, in nats.
double pykls_scan_entropy(const pykls_scan *scan);

#endif
