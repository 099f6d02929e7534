// What the sampler needs of the filter, beyond the public header.

#ifndef PYKLS_FILTER_H
#define PYKLS_FILTER_H

#include "scan.h"

// The filter's own scan, which a sampler reads into rather than keep a second one.
pykls_scan *pykls_filter_scan(pykls_filter *filter);
// Advances one step on the logits in that scan, and leaves the filtered ones there.
void pykls_filter_apply(pykls_filter *filter);
// Copies the logits that the last step changed to candidates that lie in token order.
void pykls_filter_write(const pykls_filter *filter, pykls_candidate *candidates);

#endif
