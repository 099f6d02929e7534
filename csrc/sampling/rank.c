#include "rank.h"

static void swap(pykls_rank *a, pykls_rank *b) {
    const pykls_rank held = *a;
    *a = *b;
    *b = held;
}

// Returns where the pivot ends up, behind all better ranks. The loop has no branch to mispredict.
static size_t partition(pykls_rank *ranks, size_t begin, size_t end, size_t pivot_at) {
    swap(&ranks[pivot_at], &ranks[end - 1]);
    const pykls_rank pivot = ranks[end - 1];
    size_t better = begin;
    for (size_t i = begin; i < end - 1; i++) {
        const pykls_rank rank = ranks[i];
        ranks[i] = ranks[better];
        ranks[better] = rank;
        better += rank > pivot;
    }
    swap(&ranks[better], &ranks[end - 1]);
    return better;
}

void pykls_rank_select(pykls_rank *ranks, size_t count, size_t wanted) {
    if (wanted == 0 || wanted > count) {
        return;
    }
    // Scattered pivots keep sorted and constant inputs linear too.
    uint64_t scatter = count;
    size_t begin = 0, end = count;
    while (end - begin > 1) {
        scatter = scatter * 6364136223846793005u + 1442695040888963407u;
        const size_t pivot_at = begin + (size_t)((scatter >> 32) * (end - begin) >> 32);
        const size_t placed = partition(ranks, begin, end, pivot_at);
        if (placed + 1 == wanted) {
            return;
        }
        if (placed >= wanted) {
            end = placed;
        } else {
            begin = placed + 1;
        }
    }
}
