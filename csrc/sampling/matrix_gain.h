// The matrix gain, which corrects each active logit from all the current ones.

#ifndef PYKLS_MATRIX_GAIN_H
#define PYKLS_MATRIX_GAIN_H

#include "scan.h"

// One filter's scratch space for the gain.
typedef struct {
    int16_t *codes;
    float *values; // the anchors' deviations, then the factors
    float *shift;  // of the hidden state
    float *row;
    float *corrections;
} pykls_matrix_work;

bool pykls_matrix_gain_is_valid(const pykls_matrix_gain *gain, int32_t n_vocab);
// `work` must be released even when this fails.
pykls_status pykls_matrix_work_init(pykls_matrix_work *work, const pykls_matrix_gain *gain,
                                    size_t active);
void pykls_matrix_work_release(pykls_matrix_work *work);

// Corrects the best `active` logits of the scan, lists them in `members` and returns their number.
size_t pykls_matrix_gain_apply(const pykls_matrix_gain *gain, pykls_matrix_work *work,
                               pykls_scan *scan, size_t active, int32_t *members);

#endif
