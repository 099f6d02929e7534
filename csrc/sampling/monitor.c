// The e-CUSUM monitor.
//
//   repetition  r = the share of the window that lies in n-grams which came before, less a credit
//                   for each token that is new to the answer: records have those, and loops do not
//   spike       u = 1 if the entropy is far above its recent level
//   score       a = min(1, w_rep r + w_ent u)
//   statistic   S = max(0, S + log(1 + lambda (a - mu_0))), with an alarm at S >= tau
//
// All state lies in one record a token, so winding back is dropping records.

#include <stdlib.h>
#include <string.h>

#include "../pykls.h"
#include "logarithm.h"

enum { NONE = -1, MAX_TOKENS = 1 << 28, ENTROPY_MEMORY = 32, ENTROPY_WARMUP = 8 };

// Without a floor, any flicker in a confident passage would be a spike.
static const double LEAST_ENTROPY_DEVIATION = 0.1;

// A record is indexed twice: by the n-gram that it ends, and by its token.
enum { BY_NGRAM, BY_TOKEN, KEYS };
enum { SLOTS_PER_RECORD = 2 * KEYS };

typedef struct {
    uint64_t hash;   // 0 if the record is not indexed this way
    int32_t earlier; // the key that held this hash before, numbered KEYS * record + kind
} key;

typedef struct {
    key keys[KEYS];
    int32_t token;
    int32_t in_prompt; // occurrences of the n-gram so far
    int32_t in_answer;
    int32_t last_repeat; // the latest record whose n-gram counted as repeated
    int32_t repeated;    // tokens so far that lie in such n-grams
    int32_t distinct;    // different tokens in the answer so far
    int32_t lead;        // repeated less other tokens, since the stretch began
    int32_t stretch_start;
    double entropy_mean;
    double entropy_variance;
    pykls_reading reading;
} record;

struct pykls_monitor {
    pykls_monitor_settings settings;
    record *records; // a blank one, then the prompt's, then the answer's
    int32_t answer_start;
    int32_t count;
    int32_t capacity; // a power of two
    int32_t *latest;  // the latest key with each hash, probed linearly
};

static key *key_at(const pykls_monitor *monitor, int32_t number) {
    return &monitor->records[number / KEYS].keys[number % KEYS];
}

static size_t slot_count(const pykls_monitor *monitor) {
    return SLOTS_PER_RECORD * (size_t)monitor->capacity;
}

static int32_t *slot_of(const pykls_monitor *monitor, uint64_t hash) {
    const size_t mask = slot_count(monitor) - 1;
    size_t slot = (size_t)(hash >> 32) & mask;
    while (monitor->latest[slot] != NONE && key_at(monitor, monitor->latest[slot])->hash != hash) {
        slot = (slot + 1) & mask;
    }
    return &monitor->latest[slot];
}

static pykls_status reserve(pykls_monitor *monitor, int64_t needed) {
    if (needed <= monitor->capacity) {
        return PYKLS_OK;
    }
    if (needed > MAX_TOKENS) {
        return PYKLS_NO_MEMORY;
    }
    size_t capacity = 64;
    while (capacity < (size_t)needed) {
        capacity *= 2;
    }
    record *records = realloc(monitor->records, capacity * sizeof *records);
    if (!records) {
        return PYKLS_NO_MEMORY;
    }
    monitor->records = records;
    int32_t *latest = malloc(SLOTS_PER_RECORD * capacity * sizeof *latest);
    if (!latest) {
        return PYKLS_NO_MEMORY;
    }
    free(monitor->latest);
    monitor->latest = latest;
    monitor->capacity = (int32_t)capacity;
    for (size_t slot = 0; slot < slot_count(monitor); slot++) {
        latest[slot] = NONE;
    }
    // In order of arrival, which is what lets a rewind simply empty a slot.
    for (int32_t number = 0; number < KEYS * monitor->count; number++) {
        if (key_at(monitor, number)->hash) {
            *slot_of(monitor, key_at(monitor, number)->hash) = number;
        }
    }
    return PYKLS_OK;
}

// Indexes the last record by its last `length` tokens. Returns the record where they last ended.
static const record *index_last(pykls_monitor *monitor, int kind, int32_t length) {
    uint64_t hash = kind == BY_NGRAM ? 0x243F6A8885A308D3u : 0x13198A2E03707344u;
    for (int32_t at = monitor->count - length; at < monitor->count; at++) {
        hash = (hash ^ (uint32_t)monitor->records[at].token) * 0x9E3779B97F4A7C15u;
        hash ^= hash >> 29;
    }
    hash |= 1;
    const int32_t number = KEYS * (monitor->count - 1) + kind;
    int32_t *slot = slot_of(monitor, hash);
    const int32_t earlier = *slot;
    *key_at(monitor, number) = (key){hash, earlier};
    *slot = number;
    return earlier == NONE ? NULL : &monitor->records[earlier / KEYS];
}

// Adds a record, and counts the n-gram that it ends. No n-gram reaches back before `start`.
static record *append(pykls_monitor *monitor, int32_t token, int32_t start) {
    const int32_t ngram = monitor->settings.ngram;
    record *added = &monitor->records[monitor->count++];
    *added = (record){.token = token};
    const record *earlier =
        monitor->count - start >= ngram ? index_last(monitor, BY_NGRAM, ngram) : NULL;
    if (earlier) {
        added->in_prompt = earlier->in_prompt;
        added->in_answer = earlier->in_answer;
    }
    return added;
}

static bool settings_are_valid(const pykls_monitor_settings *s) {
    return s && s->ngram >= 1 && s->ngram <= PYKLS_MAX_NGRAM && s->window >= 1 &&
           s->prompt_copies >= 0 && s->novelty_credit >= 0 && s->repetition_weight >= 0 &&
           s->entropy_weight >= 0 && s->spike_deviations >= 0 && s->baseline >= 0 &&
           s->baseline < 1 && s->bet > 0 && s->bet <= 1 && s->threshold > 0;
}

pykls_monitor *pykls_monitor_new(const pykls_monitor_settings *settings, const int32_t *prompt,
                                 int32_t prompt_length, int32_t expected_tokens) {
    if (!settings_are_valid(settings) || prompt_length < 0 || expected_tokens < 0 ||
        (prompt_length > 0 && !prompt)) {
        return NULL;
    }
    pykls_monitor *monitor = calloc(1, sizeof *monitor);
    if (!monitor || reserve(monitor, 1 + (int64_t)prompt_length + expected_tokens) != PYKLS_OK) {
        pykls_monitor_free(monitor);
        return NULL;
    }
    monitor->settings = *settings;
    monitor->records[monitor->count++] = (record){0};
    for (int32_t i = 0; i < prompt_length; i++) {
        append(monitor, prompt[i], 1)->in_prompt++;
    }
    monitor->answer_start = monitor->count;
    return monitor;
}

pykls_monitor *pykls_monitor_clone(const pykls_monitor *monitor) {
    pykls_monitor *copy = pykls_monitor_new(&monitor->settings, NULL, 0, monitor->capacity - 1);
    if (copy) {
        copy->answer_start = monitor->answer_start;
        copy->count = monitor->count;
        memcpy(copy->records, monitor->records, (size_t)monitor->count * sizeof *copy->records);
        memcpy(copy->latest, monitor->latest, slot_count(monitor) * sizeof *copy->latest);
    }
    return copy;
}

void pykls_monitor_free(pykls_monitor *monitor) {
    if (monitor) {
        free(monitor->records);
        free(monitor->latest);
        free(monitor);
    }
}

static double measure_repetition(pykls_monitor *monitor, record *now) {
    const pykls_monitor_settings *settings = &monitor->settings;
    const int32_t at = monitor->count - 1;
    const int64_t allowed = (int64_t)now->in_prompt * settings->prompt_copies;
    now->in_answer++;
    now->last_repeat = now[-1].last_repeat;
    now->repeated = now[-1].repeated;
    if (now->in_answer > 1 && now->in_answer > allowed) {
        const int32_t gap = at - now->last_repeat;
        now->repeated += gap < settings->ngram ? gap : settings->ngram;
        now->last_repeat = at;
    }
    now->distinct = now[-1].distinct + !index_last(monitor, BY_TOKEN, 1);

    const record *before = at > settings->window ? now - settings->window : monitor->records;
    const double credit = settings->novelty_credit * (now->distinct - before->distinct);
    const double share = (now->repeated - before->repeated - credit) / settings->window;
    return share < 0 ? 0 : share < 1 ? share : 1;
}

// The statistic leaves zero only once the window is mostly repeats, long after they began. So the
// beginning is tracked apart: a stretch lasts for as long as most of its tokens are repeats.
static void follow_stretch(const pykls_monitor *monitor, record *now) {
    const int32_t length = pykls_monitor_length(monitor);
    const int32_t newly_repeated = now->repeated - now[-1].repeated;
    if (now[-1].lead > 0 && !now[-1].reading.alarm) {
        now->lead = now[-1].lead + 2 * newly_repeated - 1;
        now->stretch_start = now->lead > 0 ? now[-1].stretch_start : length;
    } else {
        now->lead = newly_repeated;
        now->stretch_start = length - newly_repeated;
    }
}

static bool detect_spike(const pykls_monitor *monitor, record *now, double entropy) {
    const int32_t length = pykls_monitor_length(monitor);
    const double excess = entropy - now[-1].entropy_mean;
    const double deviation = sqrt(now[-1].entropy_variance) + LEAST_ENTROPY_DEVIATION;
    const double rate = 1.0 / (length < ENTROPY_MEMORY ? length : ENTROPY_MEMORY);
    now->entropy_mean = now[-1].entropy_mean + rate * excess;
    now->entropy_variance = (1 - rate) * (now[-1].entropy_variance + rate * excess * excess);
    return length > ENTROPY_WARMUP && excess > monitor->settings.spike_deviations * deviation;
}

static void advance_statistic(const pykls_monitor *monitor, record *now) {
    const pykls_monitor_settings *settings = &monitor->settings;
    const pykls_reading *before = &now[-1].reading;
    pykls_reading *reading = &now->reading;

    const double score = settings->repetition_weight * reading->repetition +
                         settings->entropy_weight * reading->spike;
    reading->score = score < 1 ? score : 1;
    const double statistic = (before->alarm ? 0 : before->statistic) +
                             pykls_log(1 + settings->bet * (reading->score - settings->baseline));
    reading->statistic = statistic > 0 ? statistic : 0;
    const bool was_growing = before->statistic > 0 && !before->alarm;
    reading->onset = was_growing && statistic > 0 ? before->onset : now->stretch_start;
    reading->alarm = statistic >= settings->threshold;
}

pykls_status pykls_monitor_step(pykls_monitor *monitor, int32_t token, double entropy) {
    if (!(entropy >= 0 && entropy <= 1e6)) {
        return PYKLS_BAD_ARGUMENT;
    }
    const pykls_status status = reserve(monitor, (int64_t)monitor->count + 1);
    if (status == PYKLS_OK) {
        record *now = append(monitor, token, monitor->answer_start);
        now->reading.repetition = measure_repetition(monitor, now);
        follow_stretch(monitor, now);
        now->reading.spike = detect_spike(monitor, now, entropy);
        advance_statistic(monitor, now);
    }
    return status;
}

pykls_status pykls_monitor_rewind(pykls_monitor *monitor, int32_t length) {
    if (length < 0 || length > pykls_monitor_length(monitor)) {
        return PYKLS_BAD_ARGUMENT;
    }
    const int32_t count = monitor->answer_start + length;
    for (int32_t number = KEYS * monitor->count - 1; number >= KEYS * count; number--) {
        const key *dropped = key_at(monitor, number);
        if (dropped->hash) {
            *slot_of(monitor, dropped->hash) = dropped->earlier;
        }
    }
    monitor->count = count;
    return PYKLS_OK;
}

pykls_status pykls_monitor_set_limits(pykls_monitor *monitor, double baseline, double threshold) {
    if (!(baseline >= 0 && baseline < 1 && threshold > 0)) {
        return PYKLS_BAD_ARGUMENT;
    }
    monitor->settings.baseline = baseline;
    monitor->settings.threshold = threshold;
    return PYKLS_OK;
}

int32_t pykls_monitor_length(const pykls_monitor *monitor) {
    return monitor->count - monitor->answer_start;
}

pykls_reading pykls_monitor_reading(const pykls_monitor *monitor) {
    return monitor->records[monitor->count - 1].reading;
}
