// Makes the filter, the picker and DRY's ends llama_samplers. No other file knows their interface.

#include <math.h>
#include <stdlib.h>

#include "dry.h"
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
    // The other samplers use the host and these alone.
    pykls_picker picker;
    float dry_multiplier, dry_base;
} context;

struct pykls_llama_sampler {
    const void *iface;
    context *ctx;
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
} sampler_i;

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
    context *ctx = sampler->ctx;
    pykls_scan *scan = ctx->filter ? pykls_filter_scan(ctx->filter) : &ctx->own_scan;
    ctx->entropy = 0;
    // What we cannot read passes through untouched, and leaves no trace in any state.
    if (!in_token_order(candidates, ctx->n_vocab) ||
        pykls_scan_read(scan, candidates->data, PYKLS_CANDIDATE_STRIDE) != PYKLS_OK) {
        return;
    }
    if (ctx->filter) {
        pykls_filter_apply(ctx->filter);
    }
    if (ctx->measures_entropy) {
        ctx->entropy = pykls_scan_entropy(scan);
    }
    if (!shorten(scan, ctx->shortlist, candidates) && ctx->filter) {
        pykls_filter_write(ctx->filter, candidates->data);
    }
}

static void sampler_reset(pykls_llama_sampler *sampler) {
    if (sampler->ctx->filter) {
        pykls_filter_reset(sampler->ctx->filter);
    }
}

static pykls_llama_sampler *sampler_clone(const pykls_llama_sampler *sampler) {
    const context *ctx = sampler->ctx;
    pykls_llama_sampler *copy =
        pykls_sampler_new(&ctx->host, ctx->n_vocab, ctx->filter, ctx->measures_entropy);
    if (copy) {
        copy->ctx->shortlist = ctx->shortlist;
        copy->ctx->entropy = ctx->entropy;
    }
    return copy;
}

static void free_context(context *ctx) {
    pykls_filter_free(ctx->filter);
    pykls_scan_release(&ctx->own_scan);
    free(ctx);
}

// llama.cpp deletes the shell itself.
static void sampler_free(pykls_llama_sampler *sampler) {
    free_context(sampler->ctx);
}

// With no copy_state hook, llama_sampler_copy swaps the context. Callers therefore hold the shell.
static const sampler_i sampler_iface = {
    sampler_name, NULL, sampler_apply, sampler_reset, sampler_clone, sampler_free, {NULL},
};

pykls_llama_sampler *pykls_sampler_new(const pykls_host *host, int32_t n_vocab,
                                       const pykls_filter *filter, bool measures_entropy) {
    context *ctx = calloc(1, sizeof *ctx);
    if (!ctx) {
        return NULL;
    }
    ctx->host = *host;
    ctx->n_vocab = n_vocab;
    ctx->filter = filter ? pykls_filter_clone(filter) : NULL;
    ctx->measures_entropy = measures_entropy;
    const bool scan_ready =
        filter ? ctx->filter && pykls_filter_scan(ctx->filter)->n_vocab == (size_t)n_vocab
               : pykls_scan_init(&ctx->own_scan, n_vocab) == PYKLS_OK;
    pykls_llama_sampler *sampler = scan_ready ? host->sampler_init(&sampler_iface, ctx) : NULL;
    if (!sampler) {
        free_context(ctx);
    }
    return sampler;
}

void pykls_sampler_shortlist(pykls_llama_sampler *sampler, int32_t count) {
    sampler->ctx->shortlist = count > 0 && count < sampler->ctx->n_vocab ? (size_t)count : 0;
}

double pykls_sampler_entropy(const pykls_llama_sampler *sampler) {
    return sampler->ctx->entropy;
}

// For a context that points to no memory of its own.
static pykls_llama_sampler *plain_sampler(const sampler_i *iface, context settings) {
    context *ctx = malloc(sizeof *ctx);
    if (!ctx) {
        return NULL;
    }
    *ctx = settings;
    return ctx->host.sampler_init(iface, ctx);
}

static pykls_llama_sampler *plain_clone(const pykls_llama_sampler *sampler) {
    return plain_sampler(sampler->iface, *sampler->ctx);
}

#define PLAIN_IFACE(apply)                                                                         \
    {                                                                                              \
        sampler_name, NULL, apply, NULL, plain_clone, sampler_free, {                              \
            NULL                                                                                   \
        }                                                                                          \
    }

static void picker_apply(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    pykls_pick(&sampler->ctx->picker, candidates);
}

pykls_llama_sampler *pykls_picker_new(const pykls_host *host, const pykls_sampling_params *params,
                                      uint32_t seed) {
    static const sampler_i iface = PLAIN_IFACE(picker_apply);
    const pykls_picker picker = {*params, seed, 2.0 * params->mirostat_tau};
    return plain_sampler(&iface, (context){.host = *host, .picker = picker});
}

static void dry_begin_apply(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    (void)sampler;
    pykls_dry_begin(candidates);
}

pykls_llama_sampler *pykls_dry_begin_new(const pykls_host *host) {
    static const sampler_i iface = PLAIN_IFACE(dry_begin_apply);
    return plain_sampler(&iface, (context){.host = *host});
}

static void dry_end_apply(pykls_llama_sampler *sampler, pykls_candidates *candidates) {
    pykls_dry_end(candidates, sampler->ctx->dry_multiplier, sampler->ctx->dry_base);
}

pykls_llama_sampler *pykls_dry_end_new(const pykls_host *host, float multiplier, float base) {
    static const sampler_i iface = PLAIN_IFACE(dry_end_apply);
    return plain_sampler(&iface,
                         (context){.host = *host, .dry_multiplier = multiplier, .dry_base = base});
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
