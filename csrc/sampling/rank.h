// Ranks tokens by logit, the lower id first among equals.

#ifndef PYKLS_RANK_H
#define PYKLS_RANK_H

#include <stddef.h>

#include "../quant/fp16.h"

// A logit and its token in one integer, which is larger for the better token.
typedef uint64_t pykls_rank;

static inline pykls_rank pykls_rank_of(float logit, int32_t token) {
    uint32_t bits = pykls_fp32_to_bits(logit + 0.0f); // -0 becomes +0
    bits ^= (0u - (bits >> 31)) | 0x80000000u;
    return (uint64_t)bits << 32 | (uint32_t)(INT32_MAX - token);
}

static inline int32_t pykls_rank_token(pykls_rank rank) {
    return INT32_MAX - (int32_t)(rank & INT32_MAX);
}

// Moves the best `wanted` of `count` distinct ranks to the front, with the least of them last.
void pykls_rank_select(pykls_rank *ranks, size_t count, size_t wanted);

#endif
