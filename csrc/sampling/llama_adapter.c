// Makes the picker and DRY's ends llama_samplers. No other file knows their interface.

#include <math.h>
#include <stdlib.h>

#include "dry.h"
#include "picker.h"

typedef struct {
    pykls_host host;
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

// llama.cpp deletes the shell itself.
static void sampler_free(pykls_llama_sampler *sampler) {
    free(sampler->ctx);
}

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
