// The e-CUSUM paper's monitor, over tokens.
//
//   repetition  r = the share of the window that lies in n-grams which came before
//   spike       u = 1 if the entropy is far above its recent level
//   score       a = min(1, w_rep r + w_ent u)
//   statistic   S = S + log(1 + lambda (a - mu_0)), with an alarm at S >= tau
//
// Floored at zero, S is the paper's change detector. Unfloored, it is the logarithm of its
// e-process. All state lies in one record a token, so winding back is dropping records.

#include <stdlib.h>

#include "../elementary.h"
#include "../pykls.h"
#include "index.h"

enum { ENTROPY_MEMORY = 32, ENTROPY_WARMUP = 8 };

// Without a floor, any flicker in a confident passage would be a spike.
static const double LEAST_ENTROPY_DEVIATION = 0.1;

typedef struct {
    int32_t token;
    int32_t last_repeat; // the latest record whose n-gram came before
    int32_t repeated;    // tokens so far that lie in such n-grams
    double entropy_mean;
    double entropy_variance;
    pykls_reading reading;
} record;

struct pykls_monitor {
    pykls_monitor_settings settings;
    pykls_index index; // an entry for each token
    record *records;   // a blank one, then one for each token
    int32_t capacity;
};

static bool settings_are_valid(const pykls_monitor_settings *s) {
    return s && s->ngram >= 1 && s->ngram <= PYKLS_MAX_NGRAM && s->window >= 1 &&
           s->repetition_weight >= 0 && s->entropy_weight >= 0 && s->spike_deviations >= 0 &&
           s->baseline >= 0 && s->baseline < 1 && s->bet > 0 && s->bet <= 1 && s->threshold > 0;
}

static bool reserve(pykls_monitor *monitor, int64_t tokens) {
    record *moved = pykls_grown(monitor->records, sizeof *moved, &monitor->capacity, 1 + tokens);
    monitor->records = moved ? moved : monitor->records;
    return moved && pykls_index_reserve(&monitor->index, tokens);
}

pykls_monitor *pykls_monitor_new(const pykls_monitor_settings *settings) {
    pykls_monitor *monitor = settings_are_valid(settings) ? calloc(1, sizeof *monitor) : NULL;
    if (!monitor || !reserve(monitor, 1)) {
        pykls_monitor_free(monitor);
        return NULL;
    }
    monitor->settings = *settings;
    monitor->records[0] = (record){0};
    return monitor;
}

void pykls_monitor_free(pykls_monitor *monitor) {
    if (monitor) {
        pykls_index_free(&monitor->index);
        free(monitor->records);
        free(monitor);
    }
}

static double measure_repetition(pykls_monitor *monitor, int32_t at) {
    const int32_t ngram = monitor->settings.ngram, window = monitor->settings.window;
    record *now = &monitor->records[at];
    uint64_t hash = 0;
    for (int32_t back = 0; back < ngram && back < at; back++) {
        hash = pykls_mix(hash, (uint32_t)now[-back].token);
    }
    now->last_repeat = now[-1].last_repeat;
    now->repeated = now[-1].repeated;
    if (pykls_index_add(&monitor->index, hash) != PYKLS_NO_ENTRY) {
        now->repeated += at - now->last_repeat < ngram ? at - now->last_repeat : ngram;
        now->last_repeat = at;
    }
    const int32_t recent = now->repeated - (at > window ? now[-window].repeated : 0);
    return recent < window ? (double)recent / window : 1;
}

static bool detect_spike(const pykls_monitor *monitor, int32_t at, double entropy) {
    record *now = &monitor->records[at];
    const double excess = entropy - now[-1].entropy_mean;
    const double deviation = sqrt(now[-1].entropy_variance) + LEAST_ENTROPY_DEVIATION;
    const double rate = 1.0 / (at < ENTROPY_MEMORY ? at : ENTROPY_MEMORY);
    now->entropy_mean = now[-1].entropy_mean + rate * excess;
    now->entropy_variance = (1 - rate) * (now[-1].entropy_variance + rate * excess * excess);
    return at > ENTROPY_WARMUP && excess > monitor->settings.spike_deviations * deviation;
}

pykls_status pykls_monitor_step(pykls_monitor *monitor, int32_t token, double entropy) {
    if (!(entropy >= 0 && entropy <= 1e6)) {
        return PYKLS_BAD_ARGUMENT;
    }
    const int32_t at = monitor->index.count + 1;
    if (!reserve(monitor, at)) {
        return PYKLS_NO_MEMORY;
    }
    const pykls_monitor_settings *settings = &monitor->settings;
    monitor->records[at] = (record){.token = token};
    const double score = settings->repetition_weight * measure_repetition(monitor, at) +
                         settings->entropy_weight * detect_spike(monitor, at, entropy);

    const pykls_reading *before = &monitor->records[at - 1].reading;
    pykls_reading *reading = &monitor->records[at].reading;
    reading->score = score < 1 ? score : 1;
    const double statistic = (before->alarm ? 0 : before->statistic) +
                             pykls_log(1 + settings->bet * (reading->score - settings->baseline));
    reading->statistic = statistic > 0 || !settings->floored ? statistic : 0;
    reading->alarm = statistic >= settings->threshold;
    return PYKLS_OK;
}

pykls_status pykls_monitor_rewind(pykls_monitor *monitor, int32_t length) {
    if (length < 0 || length > monitor->index.count) {
        return PYKLS_BAD_ARGUMENT;
    }
    pykls_index_truncate(&monitor->index, length);
    return PYKLS_OK;
}

pykls_reading pykls_monitor_reading(const pykls_monitor *monitor) {
    return monitor->records[monitor->index.count].reading;
}
