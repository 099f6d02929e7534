// The guard's detector: one floored log-CUSUM for each of several kinds of repetition.
//
//   hit        h = 1 if the n units that end here came often enough before
//   score      a = a + w (h - a) / memory          where w is the unit's weight
//   statistic  S = max(0, S + w log(1 + a - mu_0)), with an alarm at S >= tau
//
// Every token keeps a snapshot of the state, so winding back is dropping records.

#include <stdlib.h>

#include "../elementary.h"
#include "../pykls.h"
#include "index.h"
#include "words.h"

enum { QUICK_CHANNELS = 2 }; // the first ones, which tell what a stream should hold back
enum { EXACT_UNITS = 16, ENTRIES_PER_UNIT = PYKLS_CHANNELS + 2 };
static const double BYTES_PER_WORD = 6; // with its space
static const double MEMORY_WORDS = 10;  // of a score

typedef struct {
    uint64_t hash;
    uint32_t value; // of a number
    int32_t section;
    int32_t token;                  // the one that it starts in
    int32_t counts[PYKLS_CHANNELS]; // how often the n-gram that ends here has come in its section
} unit_record;

typedef struct {
    double score, statistic;
    double lead; // hits less misses, since the repetitive stretch began
    int32_t stretch_start, onset;
} channel_state;

typedef struct {
    pykls_reader reader;
    channel_state channels[PYKLS_CHANNELS];
    int32_t units;
    int32_t last_data;    // units up to the latest number that was data
    uint32_t last_change; // of the latest number that changed
    int32_t section;      // reasoning has one of its own
    int32_t section_start;
    int32_t unit_token; // where the unit that is being read began
    int32_t stale_from; // the same, after the latest word that was new
    bool is_reasoning;
    pykls_finding finding;
} token_record;

struct pykls_detector {
    pykls_channel channels[2][PYKLS_CHANNELS]; // by is_reasoning
    pykls_index index;                         // for each unit: its n-grams, exact one and itself
    unit_record *units;
    token_record *tokens; // the state at the start, then after each token
    int32_t unit_capacity, token_capacity, length;
};

static bool reserve(pykls_detector *detector, int64_t units, int64_t tokens) {
    void *moved =
        pykls_grown(detector->units, sizeof(unit_record), &detector->unit_capacity, units);
    if (!moved) {
        return false;
    }
    detector->units = moved;
    moved = pykls_grown(detector->tokens, sizeof(token_record), &detector->token_capacity, tokens);
    if (!moved) {
        return false;
    }
    detector->tokens = moved;
    return pykls_index_reserve(&detector->index, ENTRIES_PER_UNIT * units);
}

// Counts the n-gram that ends at the last unit. Returns where it last ended, if anywhere.
static const unit_record *count_ngram(pykls_detector *detector, int32_t units, int channel) {
    const int32_t ngram = detector->channels[0][channel].ngram;
    unit_record *now = &detector->units[units - 1];
    uint64_t hash = pykls_mix(pykls_mix(0, (uint64_t)channel), (uint64_t)now->section);
    for (int32_t at = units > ngram ? units - ngram : 0; at < units; at++) {
        hash = pykls_mix(hash, detector->units[at].hash);
    }
    const int32_t entry = pykls_index_add(&detector->index, hash);
    const unit_record *earlier =
        entry == PYKLS_NO_ENTRY ? NULL : &detector->units[entry / ENTRIES_PER_UNIT];
    now->counts[channel] = 1 + (earlier ? earlier->counts[channel] : 0);
    return earlier;
}

// Whether the last units came before, with the very same numbers.
static bool recurs_exactly(pykls_detector *detector, int32_t units) {
    uint64_t hash = pykls_mix(0, PYKLS_CHANNELS);
    for (int32_t at = units > EXACT_UNITS ? units - EXACT_UNITS : 0; at < units; at++) {
        hash = pykls_mix(hash, detector->units[at].hash + detector->units[at].value);
    }
    return pykls_index_add(&detector->index, hash) != PYKLS_NO_ENTRY;
}

static bool is_new_in_section(pykls_detector *detector, const unit_record *unit) {
    const uint64_t hash = pykls_mix(pykls_mix(unit->hash, PYKLS_CHANNELS), (uint64_t)unit->section);
    return pykls_index_add(&detector->index, hash) == PYKLS_NO_ENTRY;
}

static void advance(channel_state *state, const pykls_channel *channel, bool hit, double weight,
                    int32_t ngram_start, int32_t next_token) {
    // The score lags, so where the repeats began is tracked apart.
    if (state->lead <= 0) {
        state->stretch_start = ngram_start;
    }
    state->lead += weight * (hit - channel->baseline);
    if (state->lead <= 0) {
        state->lead = 0;
        state->stretch_start = next_token;
    }
    if (state->statistic <= 0) {
        state->onset = state->stretch_start;
    }
    state->score += weight * (hit - state->score) / MEMORY_WORDS;
    state->statistic += weight * pykls_log(1 + state->score - channel->baseline);
    state->statistic = state->statistic > 0 ? state->statistic : 0;
}

static void take_unit(pykls_detector *detector, token_record *state, const pykls_unit *unit) {
    unit_record *now = &detector->units[state->units++];
    *now = (unit_record){unit->hash, unit->value, state->section, state->unit_token, {0}};
    const unit_record *earlier = count_ngram(detector, state->units, 0);
    for (int s = 1; s < PYKLS_CHANNELS; s++) {
        count_ngram(detector, state->units, s);
    }
    const uint32_t change = earlier ? now->value - earlier->value : 0;
    const bool recurs = recurs_exactly(detector, state->units);
    // A number that stands still or counts is part of a loop. Any other is data.
    if (!recurs && change > 1 && change != state->last_change) {
        state->last_data = state->units;
    }
    state->last_change = change ? change : state->last_change;
    if (is_new_in_section(detector, now)) {
        state->stale_from = detector->length - 1;
    }
    const double weight = (unit->bytes + 1) / BYTES_PER_WORD;
    for (int s = 0; s < PYKLS_CHANNELS; s++) {
        const pykls_channel *channel = &detector->channels[state->is_reasoning][s];
        const bool is_new =
            channel->reads_numbers && state->units - state->last_data < channel->ngram;
        const bool hit = !is_new && now->counts[s] > channel->repeats;
        const int32_t first = state->units > channel->ngram ? state->units - channel->ngram : 0;
        const int32_t start = detector->units[first].section == state->section
                                  ? detector->units[first].token
                                  : state->section_start;
        advance(&state->channels[s], channel, hit, weight, start, detector->length);
    }
}

static void take_text(pykls_detector *detector, token_record *state, const uint8_t *text,
                      size_t size) {
    for (size_t at = 0; at < size; at++) {
        pykls_unit units[PYKLS_MOST_UNITS_PER_BYTE];
        const int count = pykls_read_byte(&state->reader, text[at], units);
        for (int i = 0; i < count; i++) {
            take_unit(detector, state, &units[i]);
            state->unit_token = detector->length ? detector->length - 1 : 0;
        }
    }
}

static void begin_section(token_record *state, int32_t start) {
    state->section++;
    state->reader = (pykls_reader){0};
    state->unit_token = state->section_start = state->stale_from = start;
    for (int s = 0; s < PYKLS_CHANNELS; s++) {
        state->channels[s] = (channel_state){.stretch_start = start, .onset = start};
    }
}

static void conclude(const pykls_detector *detector, token_record *state) {
    pykls_finding *finding = &state->finding;
    *finding = (pykls_finding){.onset = detector->length, .suspect_from = detector->length};
    for (int s = 0; s < PYKLS_CHANNELS; s++) {
        const pykls_channel *channel = &detector->channels[state->is_reasoning][s];
        const channel_state *now = &state->channels[s];
        finding->scores[s] = now->score;
        if (now->statistic / channel->threshold > finding->suspicion) {
            finding->suspicion = now->statistic / channel->threshold;
            finding->onset = now->onset;
        }
        if (s < QUICK_CHANNELS && now->lead > 0 && now->stretch_start < finding->suspect_from) {
            finding->suspect_from = now->stretch_start;
        }
    }
    // A channel that waits for several repeats sees their start late.
    if (state->channels[0].lead > 0 && state->channels[0].stretch_start < finding->onset) {
        finding->onset = state->channels[0].stretch_start;
    }
    finding->stale_from = state->stale_from;
}

static bool channels_are_valid(const pykls_channel *channels, const pykls_channel *first) {
    for (int s = 0; s < PYKLS_CHANNELS; s++) {
        const pykls_channel *channel = &channels[s];
        if (!(channel->ngram >= 1 && channel->ngram <= PYKLS_MAX_NGRAM &&
              channel->ngram == first[s].ngram && channel->repeats >= 1 && channel->baseline >= 0 &&
              channel->baseline < 1 && channel->threshold > 0)) {
            return false;
        }
    }
    return true;
}

pykls_detector *pykls_detector_new(const pykls_channel *plain, const pykls_channel *reasoning) {
    if (!channels_are_valid(plain, plain) || !channels_are_valid(reasoning, plain)) {
        return NULL;
    }
    pykls_detector *detector = calloc(1, sizeof *detector);
    if (!detector || !reserve(detector, 1, 1)) {
        pykls_detector_free(detector);
        return NULL;
    }
    for (int s = 0; s < PYKLS_CHANNELS; s++) {
        detector->channels[0][s] = plain[s];
        detector->channels[1][s] = reasoning[s];
    }
    detector->tokens[0] = (token_record){0};
    return detector;
}

void pykls_detector_free(pykls_detector *detector) {
    if (detector) {
        pykls_index_free(&detector->index);
        free(detector->units);
        free(detector->tokens);
        free(detector);
    }
}

pykls_status pykls_detector_step(pykls_detector *detector, const char *piece, size_t size,
                                 bool is_reasoning) {
    token_record state = detector->tokens[detector->length];
    if (size > INT32_MAX ||
        !reserve(detector, (int64_t)state.units + (int64_t)size + 1, detector->length + 2)) {
        return PYKLS_NO_MEMORY;
    }
    if (state.is_reasoning && !is_reasoning) {
        begin_section(&state, detector->length);
    }
    state.is_reasoning = is_reasoning;
    detector->length++;
    take_text(detector, &state, (const uint8_t *)piece, size);
    conclude(detector, &state);
    detector->tokens[detector->length] = state;
    return PYKLS_OK;
}

void pykls_detector_restart(pykls_detector *detector) {
    token_record *state = &detector->tokens[detector->length];
    state->stale_from = detector->length;
    for (int s = 0; s < PYKLS_CHANNELS; s++) {
        state->channels[s].statistic = 0;
    }
    conclude(detector, state);
}

pykls_status pykls_detector_rewind(pykls_detector *detector, int32_t length) {
    if (length < 0 || length > detector->length) {
        return PYKLS_BAD_ARGUMENT;
    }
    detector->length = length;
    pykls_index_truncate(&detector->index, ENTRIES_PER_UNIT * detector->tokens[length].units);
    return PYKLS_OK;
}

pykls_finding pykls_detector_finding(const pykls_detector *detector) {
    return detector->tokens[detector->length].finding;
}
