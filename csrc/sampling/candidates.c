// Turns logits into llama.cpp's candidates. One scan serves the filter, the entropy and top-k.

#include <stdlib.h>

#include "filter.h"

struct pykls_scanner {
    pykls_filter *filter;
    bool measures_entropy;
    pykls_scan own_scan; // unused beside a filter, which has one
};

static pykls_scan *scan_of(pykls_scanner *scanner) {
    return scanner->filter ? pykls_filter_scan(scanner->filter) : &scanner->own_scan;
}

pykls_scanner *pykls_scanner_new(int32_t n_vocab, const pykls_filter *filter,
                                 bool measures_entropy) {
    pykls_scanner *scanner = calloc(1, sizeof *scanner);
    if (!scanner) {
        return NULL;
    }
    scanner->filter = filter ? pykls_filter_clone(filter) : NULL;
    scanner->measures_entropy = measures_entropy;
    if (filter ? scanner->filter && scan_of(scanner)->n_vocab == (size_t)n_vocab
               : pykls_scan_init(&scanner->own_scan, n_vocab) == PYKLS_OK) {
        return scanner;
    }
    pykls_scanner_free(scanner);
    return NULL;
}

void pykls_scanner_free(pykls_scanner *scanner) {
    pykls_filter_free(scanner->filter);
    pykls_scan_release(&scanner->own_scan);
    free(scanner);
}

void pykls_scanner_reset(pykls_scanner *scanner) {
    if (scanner->filter) {
        pykls_filter_reset(scanner->filter);
    }
}

static int best_first(const void *a, const void *b) {
    const pykls_rank left = *(const pykls_rank *)a, right = *(const pykls_rank *)b;
    return (left < right) - (left > right);
}

// How llama.cpp orders equal logits depends on the whole array. To pick the same tokens, we
// shorten the list only when the best `count` and the runner-up all differ.
static bool shorten(pykls_scan *scan, size_t count, pykls_candidates *candidates) {
    if (count == 0 || count >= scan->n_vocab || pykls_scan_best(scan, count + 1) <= count) {
        return false;
    }
    qsort(scan->ranks, count, sizeof *scan->ranks, best_first);
    for (size_t i = 0; i < count; i++) {
        if (scan->logits[pykls_rank_token(scan->ranks[i])] ==
            scan->logits[pykls_rank_token(scan->ranks[i + 1])]) {
            return false;
        }
    }
    for (size_t i = 0; i < count; i++) {
        const int32_t token = pykls_rank_token(scan->ranks[i]);
        candidates->data[i] = (pykls_candidate){token, scan->logits[token], 0.0f};
    }
    *candidates = (pykls_candidates){candidates->data, count, -1, true};
    return true;
}

double pykls_scanner_fill(pykls_scanner *scanner, const float *logits, size_t shortlist,
                          pykls_candidates *candidates) {
    pykls_scan *scan = scan_of(scanner);
    double entropy = 0;
    // What we cannot read passes through untouched, and leaves no trace in any state.
    if ((scanner->filter || scanner->measures_entropy || shortlist) &&
        pykls_scan_read(scan, logits) == PYKLS_OK) {
        if (scanner->filter) {
            pykls_filter_apply(scanner->filter);
        }
        entropy = scanner->measures_entropy ? pykls_scan_entropy(scan) : 0;
        if (shorten(scan, shortlist, candidates)) {
            return entropy;
        }
        logits = scan->logits;
    }
    pykls_candidate *data = candidates->data;
    for (size_t token = 0; token < scan->n_vocab; token++) {
        data[token] = (pykls_candidate){(int32_t)token, logits[token], 0.0f};
    }
    *candidates = (pykls_candidates){data, scan->n_vocab, -1, false};
    return entropy;
}
