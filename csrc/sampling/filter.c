// Kalman logit smoothing: estimate += gain * (logit - estimate), for each token of an active set.
// A filter with a matrix gain keeps no estimates, and leaves the step to matrix_gain.c.
//
// Logits outside the active set pass through, so an argmax or a top-k over the result compares
// corrected logits inside the set with raw ones outside it.

#include "filter.h"

#include <math.h>
#include <stdlib.h>

#include "matrix_gain.h"

struct pykls_filter {
    pykls_filter_settings settings; // owns its gains
    pykls_scan scan;
    int32_t *members;
    size_t member_count;
    pykls_matrix_work matrix_work;

    // Only without a matrix gain:
    int32_t steps;        // since the last reset, counted to the end of the warm-up
    float *estimates;     // by token; NaN outside the active set
    bool *chosen;         // by token; all false between steps
    pykls_rank *previous; // scratch: the last step's members, ranked by estimate
};

static bool settings_are_valid(const pykls_filter_settings *settings) {
    if (!settings || settings->active < 0 || settings->warmup < 0 ||
        settings->n_vocab > PYKLS_MAX_VOCABULARY) {
        return false;
    }
    if (settings->matrix) {
        return settings->active > 0 &&
               pykls_matrix_gain_is_valid(settings->matrix, settings->n_vocab);
    }
    bool valid = settings->gains != NULL;
    for (int32_t token = 0; valid && token < settings->n_vocab; token++) {
        valid = settings->gains[token] > 0 && settings->gains[token] <= 1;
    }
    return valid;
}

static bool allocate_estimates(pykls_filter *filter, const float *gains, size_t capacity) {
    const size_t n_vocab = filter->scan.n_vocab;
    float *own_gains = malloc(n_vocab * sizeof *own_gains);
    filter->settings.gains = own_gains;
    filter->estimates = malloc(n_vocab * sizeof *filter->estimates);
    filter->chosen = calloc(n_vocab, sizeof *filter->chosen);
    filter->previous = malloc(capacity * sizeof *filter->previous);
    if (!own_gains || !filter->estimates || !filter->chosen || !filter->previous) {
        return false;
    }
    memcpy(own_gains, gains, n_vocab * sizeof *own_gains);
    for (size_t token = 0; token < n_vocab; token++) {
        filter->estimates[token] = NAN;
    }
    return true;
}

static bool allocate(pykls_filter *filter, const pykls_filter_settings *settings) {
    const bool whole = settings->active == 0 || settings->active >= settings->n_vocab;
    filter->settings = *settings;
    filter->settings.gains = NULL;
    filter->settings.active = whole ? settings->n_vocab : settings->active;
    if (pykls_scan_init(&filter->scan, settings->n_vocab) != PYKLS_OK) {
        return false;
    }
    const size_t capacity = (size_t)filter->settings.active;
    filter->members = malloc(capacity * sizeof *filter->members);
    return filter->members &&
           (settings->matrix ? pykls_matrix_work_init(&filter->matrix_work, settings->matrix,
                                                      capacity) == PYKLS_OK
                             : allocate_estimates(filter, settings->gains, capacity));
}

pykls_filter *pykls_filter_new(const pykls_filter_settings *settings) {
    pykls_filter *filter = settings_are_valid(settings) ? calloc(1, sizeof *filter) : NULL;
    if (filter && !allocate(filter, settings)) {
        pykls_filter_free(filter);
        return NULL;
    }
    return filter;
}

pykls_filter *pykls_filter_clone(const pykls_filter *filter) {
    pykls_filter *copy = pykls_filter_new(&filter->settings);
    if (copy && filter->estimates) {
        copy->steps = filter->steps;
        copy->member_count = filter->member_count;
        memcpy(copy->members, filter->members, filter->member_count * sizeof *copy->members);
        memcpy(copy->estimates, filter->estimates, filter->scan.n_vocab * sizeof *copy->estimates);
    }
    return copy;
}

void pykls_filter_free(pykls_filter *filter) {
    if (filter) {
        pykls_scan_release(&filter->scan);
        pykls_matrix_work_release(&filter->matrix_work);
        free((void *)filter->settings.gains);
        free(filter->estimates);
        free(filter->chosen);
        free(filter->members);
        free(filter->previous);
        free(filter);
    }
}

void pykls_filter_reset(pykls_filter *filter) {
    for (size_t i = 0; filter->estimates && i < filter->member_count; i++) {
        filter->estimates[filter->members[i]] = NAN;
    }
    filter->member_count = 0;
    filter->steps = 0;
}

static void choose_all_tokens(pykls_filter *filter) {
    filter->member_count = 0;
    for (size_t token = 0; token < filter->scan.n_vocab; token++) {
        if (filter->scan.logits[token] > PYKLS_MASKED_AT) {
            filter->members[filter->member_count++] = (int32_t)token;
        } else {
            filter->estimates[token] = NAN;
        }
    }
}

// Half of the places go to the best logits and half to the best estimates. A member that makes
// neither half is evicted, and starts cold if it returns.
static void choose_best_tokens(pykls_filter *filter) {
    const size_t active = (size_t)filter->settings.active, previous_count = filter->member_count;
    for (size_t i = 0; i < previous_count; i++) {
        const int32_t token = filter->members[i];
        filter->previous[i] = pykls_rank_of(filter->estimates[token], token);
    }
    pykls_rank_select(filter->previous, previous_count, active / 2);

    size_t count = pykls_scan_best(&filter->scan, active - active / 2);
    for (size_t i = 0; i < count; i++) {
        filter->members[i] = pykls_rank_token(filter->scan.ranks[i]);
        filter->chosen[filter->members[i]] = true;
    }
    for (size_t i = 0; i < previous_count; i++) {
        const int32_t token = pykls_rank_token(filter->previous[i]);
        if (filter->chosen[token]) {
            continue;
        }
        if (i < active / 2 && filter->scan.logits[token] > PYKLS_MASKED_AT) {
            filter->members[count++] = token;
        } else {
            filter->estimates[token] = NAN;
        }
    }
    for (size_t i = 0; i < count; i++) {
        filter->chosen[filter->members[i]] = false;
    }
    filter->member_count = count;
}

static void correct_members(pykls_filter *filter) {
    const float level = filter->settings.centre ? filter->scan.mean : 0.0f;
    const bool warm = filter->steps >= filter->settings.warmup;
    for (size_t i = 0; i < filter->member_count; i++) {
        const int32_t token = filter->members[i];
        const float observed = filter->scan.logits[token] - level;
        // Written as a correction to the logit, so that a gain of 1 changes no bit.
        const float lag = filter->estimates[token] - observed;
        const float correction =
            warm && !isnan(lag) ? (1.0f - filter->settings.gains[token]) * lag : 0.0f;
        filter->estimates[token] = observed + correction;
        filter->scan.logits[token] += correction;
    }
    filter->steps += !warm;
}

static void refresh_peaks(pykls_filter *filter) {
    pykls_scan *scan = &filter->scan;
    const bool all = filter->member_count >= scan->groups;
    for (size_t i = 0; i < (all ? scan->groups : filter->member_count); i++) {
        pykls_scan_refresh(scan, all ? i : (size_t)filter->members[i] / PYKLS_GROUP);
    }
}

pykls_scan *pykls_filter_scan(pykls_filter *filter) {
    return &filter->scan;
}

void pykls_filter_apply(pykls_filter *filter) {
    const pykls_filter_settings *settings = &filter->settings;
    if (settings->matrix) {
        filter->member_count =
            pykls_matrix_gain_apply(settings->matrix, &filter->matrix_work, &filter->scan,
                                    (size_t)settings->active, filter->members);
    } else {
        (settings->active == settings->n_vocab ? choose_all_tokens : choose_best_tokens)(filter);
        correct_members(filter);
    }
    refresh_peaks(filter);
}

pykls_status pykls_filter_step(pykls_filter *filter, const float *logits, float *filtered) {
    const pykls_status status = pykls_scan_read(&filter->scan, logits);
    if (status == PYKLS_OK) {
        pykls_filter_apply(filter);
        memcpy(filtered, filter->scan.logits, filter->scan.n_vocab * sizeof *filtered);
    }
    return status;
}
