#include "scan.h"

#include <stdlib.h>

#include "../elementary.h"

#ifdef _MSC_VER
#include <intrin.h>
#endif

// Kernels sum in single precision, so they get this many groups at a time; doubles do the rest.
enum { GROUPS_PER_SUM = 32 };

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static unsigned lowest_bit(uint64_t bits) {
#ifdef _MSC_VER
    unsigned long index;
    _BitScanForward64(&index, bits);
    return index;
#else
    return (unsigned)__builtin_ctzll(bits);
#endif
}

static double add_lanes(const float *lanes) {
    double sum = 0;
    for (size_t lane = 0; lane < PYKLS_LANES; lane++) {
        sum += (double)lanes[lane];
    }
    return sum;
}

pykls_status pykls_scan_init(pykls_scan *scan, int32_t n_vocab) {
    *scan = (pykls_scan){.kernels = pykls_kernels_current()};
    if (n_vocab < 1 || n_vocab > PYKLS_MAX_VOCABULARY) {
        return PYKLS_BAD_ARGUMENT;
    }
    scan->n_vocab = (size_t)n_vocab;
    scan->groups = (scan->n_vocab + PYKLS_GROUP - 1) / PYKLS_GROUP;
    scan->logits = malloc(scan->groups * PYKLS_GROUP * sizeof *scan->logits);
    scan->peaks = malloc(scan->groups * sizeof *scan->peaks);
    scan->ranks = malloc(scan->n_vocab * sizeof *scan->ranks);
    return scan->logits && scan->peaks && scan->ranks ? PYKLS_OK : PYKLS_NO_MEMORY;
}

void pykls_scan_release(pykls_scan *scan) {
    free(scan->logits);
    free(scan->peaks);
    free(scan->ranks);
}

// Reads the last group, which may be short, through a padded copy.
static pykls_totals gather_last(pykls_scan *scan, const float *logits) {
    const size_t group = scan->groups - 1, start = group * PYKLS_GROUP;
    float padded[PYKLS_GROUP];
    for (size_t i = 0; i < PYKLS_GROUP; i++) {
        padded[i] = start + i < scan->n_vocab ? logits[start + i] : -INFINITY;
    }
    return scan->kernels->gather(padded, 1, scan->logits + start, scan->peaks + group);
}

pykls_status pykls_scan_read(pykls_scan *scan, const float *logits) {
    pykls_totals totals = gather_last(scan, logits);
    double sum = add_lanes(totals.sums);
    int32_t unmasked = totals.unmasked;
    for (size_t group = 0; group < scan->groups - 1 && !totals.bad; group += GROUPS_PER_SUM) {
        const size_t start = group * PYKLS_GROUP;
        totals =
            scan->kernels->gather(logits + start, smaller(GROUPS_PER_SUM, scan->groups - 1 - group),
                                  scan->logits + start, scan->peaks + group);
        sum += add_lanes(totals.sums);
        unmasked += totals.unmasked;
    }
    if (totals.bad) {
        return PYKLS_BAD_LOGITS;
    }
    scan->mean = unmasked ? (float)(sum / unmasked) : 0.0f;
    return PYKLS_OK;
}

void pykls_scan_refresh(pykls_scan *scan, size_t group) {
    scan->peaks[group] = scan->kernels->peak(scan->logits + group * PYKLS_GROUP);
}

// At least `wanted` logits reach the peak of the `wanted`-th best group, and few others do.
static float lower_bound(pykls_scan *scan, size_t wanted) {
    const float least_unmasked = nextafterf(PYKLS_MASKED_AT, 0.0f);
    if (wanted > scan->groups) {
        return least_unmasked;
    }
    for (size_t group = 0; group < scan->groups; group++) {
        scan->ranks[group] = pykls_rank_of(scan->peaks[group], (int32_t)group);
    }
    pykls_rank_select(scan->ranks, scan->groups, wanted);
    const float peak = scan->peaks[pykls_rank_token(scan->ranks[wanted - 1])];
    return peak > least_unmasked ? peak : least_unmasked;
}

size_t pykls_scan_best(pykls_scan *scan, size_t wanted) {
    if (wanted == 0) {
        return 0;
    }
    const float bound = lower_bound(scan, wanted);
    size_t found = 0;
    for (size_t group = 0; group < scan->groups; group++) {
        if (scan->peaks[group] < bound) {
            continue;
        }
        const size_t start = group * PYKLS_GROUP;
        for (uint64_t hits = scan->kernels->at_least(scan->logits + start, bound); hits;
             hits &= hits - 1) {
            const size_t token = start + lowest_bit(hits);
            scan->ranks[found++] = pykls_rank_of(scan->logits[token], (int32_t)token);
        }
    }
    wanted = smaller(wanted, found);
    pykls_rank_select(scan->ranks, found, wanted);
    return wanted;
}

double pykls_scan_entropy(const pykls_scan *scan) {
    float top = -INFINITY;
    for (size_t group = 0; group < scan->groups; group++) {
        top = scan->peaks[group] > top ? scan->peaks[group] : top;
    }
    if (top <= PYKLS_MASKED_AT) {
        return 0;
    }
    double weight = 0, moment = 0;
    for (size_t group = 0; group < scan->groups; group += GROUPS_PER_SUM) {
        const pykls_mass mass = scan->kernels->mass(
            scan->logits + group * PYKLS_GROUP, smaller(GROUPS_PER_SUM, scan->groups - group), top);
        weight += add_lanes(mass.weights);
        moment += add_lanes(mass.moments);
    }
    return pykls_log(weight) - PYKLS_LN_2 * moment / weight;
}
