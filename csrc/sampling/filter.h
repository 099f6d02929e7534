// What the scanner needs of the filter, beyond the public header.

#ifndef PYKLS_FILTER_H
#define PYKLS_FILTER_H

#include "scan.h"

// The filter's own scan, which the scanner fills rather than keep a second one.
pykls_scan *pykls_filter_scan(pykls_filter *filter);
// Advances one step on the logits in that scan, and leaves the filtered ones there.
void pykls_filter_apply(pykls_filter *filter);

#endif
