// Makes the filter and the picker llama_samplers. No other file knows their interface.

#include <math.h>
#include <stdlib.h>

#include "filter.h"
#include "picker.h"

_Static_assert(sizeof(pykls_candidate) == PYKLS_CANDIDATE_STRIDE * sizeof(float) &&
                   offsetof(pykls_candidate, logit) == sizeof(float),
               "the kernels read candidates as three words");

typedef struct {
    pykls_host host;
    int32_t n_vocab;
    pykls_filter *filter;
    bool measures_entropy;
    pykls_scan own_scan; // unused beside a filter, which has one
    size_t shortlist;
    double entropy;
    pykls_picker picker; // a picker uses this and the host alone
} context;

struct pykls_llama_sampler {
    const void *interface_table;
    context *state;
};

// llama_sampler_i only grows at its end, and llama.cpp reads the new slots, so we keep zeroed ones.
typedef struct {
    const char *(*name)(const pykls_llama_sampler *);
    void (*accept)(pykls_llama_sampler *, int32_t);
    void (*apply)(pykls_llama_sampler *, pykls_candidates *);
    void (*reset)(pykls_llama_sampler *);
    pykls_llama_sampler *(*clone)(const pykls_llama_sampler *);
    void (*free)(pykls_llama_sampler *);
    void (*spare[PYKLS_SAMPLER_SLOTS - 6])(void);
} interface_table;

static const char *sampler_name(const pykls_llama_sampler *sampler) {
    (void)sampler;
    return "pykls";
}

static bool in_token_order(const pykls_candidates *candidates, int32_t n_vocab) {
    return candidates->size == (size_t)n_vocab && !candidates->sorted &&
           candidates->data[0].id == 0 && candidates->data[n_vocab - 1].id == n_vocab - 1;
}

static int best_first(const void *a, const void *b) {
    const pykls_rank left = *(const pykls_rank *)a, right = *(const pykls_rank *)b;
    return (left < right) - (left > right);
}

// How llama.cpp orders equal logits depends on the whole array. To pick the same tokens, we
// shorten the list only when the best `count` and the runner-up all differ.
static bool shorten(pykls_scan *scan, size_t count, pykls_candidates *candidates) {
    if (count == 0 || pykls_scan_best(scan, count + 1) <= count) {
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
    candidates->size = count;
    candidates->sorted = true;
    return true;
}

static void sampler_apply(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    context *state = sampler->state;
    pykls_scan *scan = state->filter ? pykls_filter_scan(state->filter) : &state->own_scan;
    state->entropy = 0;
    // What we cannot read passes through untouched, and leaves no trace in any state.
    if (!in_token_order(candidates, state->n_vocab) ||
        pykls_scan_read(scan, candidates->data, PYKLS_CANDIDATE_STRIDE) != PYKLS_OK) {
        return;
    }
    if (state->filter) {
        pykls_filter_apply(state->filter);
    }
    if (state->measures_entropy) {
        state->entropy = pykls_scan_entropy(scan);
    }
    if (!shorten(scan, state->shortlist, candidates) && state->filter) {
        pykls_filter_write(state->filter, candidates->data);
    }
}

static void sampler_reset(pykls_llama_sampler *sampler) {
    if (sampler->state->filter) {
        pykls_filter_reset(sampler->state->filter);
    }
}

static pykls_llama_sampler *sampler_clone(const pykls_llama_sampler *sampler) {
    const context *state = sampler->state;
    pykls_llama_sampler *copy =
        pykls_sampler_new(&state->host, state->n_vocab, state->filter, state->measures_entropy);
    if (copy) {
        copy->state->shortlist = state->shortlist;
        copy->state->entropy = state->entropy;
    }
    return copy;
}

static void free_context(context *state) {
    pykls_filter_free(state->filter);
    pykls_scan_release(&state->own_scan);
    free(state);
}

// llama.cpp deletes the shell itself.
static void sampler_free(pykls_llama_sampler *sampler) {
    free_context(sampler->state);
}

// With no copy_state hook, llama_sampler_copy swaps the context. Callers therefore hold the shell.
static const interface_table hooks = {
    sampler_name, NULL, sampler_apply, sampler_reset, sampler_clone, sampler_free, {NULL},
};

pykls_llama_sampler *pykls_sampler_new(const pykls_host *host, int32_t n_vocab,
                                       const pykls_filter *filter, bool measures_entropy) {
    context *state = calloc(1, sizeof *state);
    if (!state) {
        return NULL;
    }
    state->host = *host;
    state->n_vocab = n_vocab;
    state->filter = filter ? pykls_filter_clone(filter) : NULL;
    state->measures_entropy = measures_entropy;
    const bool scan_ready =
        filter ? state->filter && pykls_filter_scan(state->filter)->n_vocab == (size_t)n_vocab
               : pykls_scan_init(&state->own_scan, n_vocab) == PYKLS_OK;
    pykls_llama_sampler *sampler = scan_ready ? host->sampler_init(&hooks, state) : NULL;
    if (!sampler) {
        free_context(state);
    }
    return sampler;
}

void pykls_sampler_shortlist(pykls_llama_sampler *sampler, int32_t count) {
    sampler->state->shortlist = count > 0 && count < sampler->state->n_vocab ? (size_t)count : 0;
}

double pykls_sampler_entropy(const pykls_llama_sampler *sampler) {
    return sampler->state->entropy;
}

static void picker_apply(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    pykls_pick(&sampler->state->picker, candidates);
}

static pykls_llama_sampler *picker_clone(const pykls_llama_sampler *sampler) {
    const context *state = sampler->state;
    pykls_llama_sampler *copy = pykls_picker_new(&state->host, &state->picker.picking, 0);
    if (copy) {
        copy->state->picker = state->picker;
    }
    return copy;
}

static const interface_table picker_hooks = {
    sampler_name, NULL, picker_apply, NULL, picker_clone, sampler_free, {NULL},
};

pykls_llama_sampler *pykls_picker_new(const pykls_host *host, const pykls_picking *picking,
                                      uint32_t seed) {
    context *state = calloc(1, sizeof *state);
    if (!state) {
        return NULL;
    }
    state->host = *host;
    state->picker = (pykls_picker){*picking, seed, 2.0 * picking->mirostat_tau};
    return host->sampler_init(&picker_hooks, state);
}

void pykls_candidates_fill(pykls_candidates *candidates, const float *logits, int32_t n_vocab) {
    pykls_candidate *data = candidates->data;
    for (int32_t token = 0; token < n_vocab; token++) {
        data[token] = (pykls_candidate){token, logits[token], 0.0f};
    }
    *candidates = (pykls_candidates){data, (size_t)n_vocab, -1, false};
}

pykls_status pykls_chain_draw(const pykls_host *host, pykls_llama_sampler *to_apply,
                              pykls_llama_sampler *to_accept, pykls_candidates *candidates,
                              int32_t *token) {
    host->sampler_apply(to_apply, candidates);
    if (candidates->selected < 0 || (uint64_t)candidates->selected >= candidates->size) {
        return PYKLS_NO_TOKEN;
    }
    const pykls_candidate chosen = candidates->data[candidates->selected];
    if (isnan(chosen.logit)) {
        return PYKLS_BAD_LOGITS;
    }
    if (chosen.logit == -INFINITY) {
        return PYKLS_NO_TOKEN;
    }
    host->sampler_accept(to_accept, chosen.id);
    *token = chosen.id;
    return PYKLS_OK;
}
