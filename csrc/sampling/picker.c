#include "picker.h"

#include <float.h>
#include <stdlib.h>

#include "../elementary.h"
#include "rank.h"

enum { MIROSTAT_M = 100 };

// SplitMix64.
static double next_uniform(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

// Ties go to the lower token, so that any sort gives one order.
static bool is_better(const pykls_candidate *a, const pykls_candidate *b) {
    return a->logit > b->logit || (a->logit == b->logit && a->id < b->id);
}

static int best_first(const void *a, const void *b) {
    return is_better(b, a) - is_better(a, b);
}

static int least_p_first(const void *a, const void *b) {
    const float left = ((const pykls_candidate *)a)->p, right = ((const pykls_candidate *)b)->p;
    return left == right ? best_first(a, b) : left < right ? -1 : 1;
}

// In a heap with the worst on top.
static void sift_down(pykls_candidate *heap, size_t count, size_t at) {
    const pykls_candidate moved = heap[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_better(&heap[child], &heap[child + 1]);
        if (!is_better(&moved, &heap[child])) {
            break;
        }
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

static size_t digit_of(const pykls_candidate *candidate, int pass) {
    return ~pykls_rank_of(candidate->logit, 0) >> (32 + 8 * pass) & UINT8_MAX;
}

// qsort would take longer over a whole vocabulary than a small model takes over a token. A radix
// sort keeps ties as they came, so it serves where that is in the order of their tokens.
static void sort_best_first(pykls_candidate *data, size_t count) {
    bool suits_radix = count > UINT8_MAX;
    for (size_t i = 1; i < count && suits_radix; i++) {
        suits_radix = data[i - 1].id < data[i].id;
    }
    pykls_candidate *spare = suits_radix ? malloc(count * sizeof *data) : NULL;
    if (!spare) {
        qsort(data, count, sizeof *data, best_first);
        return;
    }
    for (int pass = 0; pass < 4; pass++) {
        pykls_candidate *from = pass % 2 ? spare : data, *to = pass % 2 ? data : spare;
        size_t starts[UINT8_MAX + 2] = {0};
        for (size_t i = 0; i < count; i++) {
            starts[digit_of(&from[i], pass) + 1]++;
        }
        for (size_t digit = 1; digit <= UINT8_MAX; digit++) {
            starts[digit] += starts[digit - 1];
        }
        for (size_t i = 0; i < count; i++) {
            to[starts[digit_of(&from[i], pass)]++] = from[i];
        }
    }
    free(spare);
}

// Sorts the best `wanted` to the front, and returns how many of them can be picked.
static size_t top_k(pykls_candidate *data, size_t size, size_t wanted) {
    for (size_t i = 0; i < size; i++) {
        if (isnan(data[i].logit)) {
            return 0;
        }
    }
    size_t count = wanted < size ? wanted : size;
    for (size_t at = count / 2; count < size && at-- > 0;) {
        sift_down(data, count, at);
    }
    for (size_t i = count; i < size; i++) {
        if (is_better(&data[i], data)) {
            data[0] = data[i];
            sift_down(data, count, 0);
        }
    }
    sort_best_first(data, count);
    while (count && data[count - 1].logit < -FLT_MAX) {
        count--;
    }
    return count;
}

// Equal logits weigh the same, infinite ones too.
static double weight(const pykls_candidate *candidate, float peak, double temp) {
    return candidate->logit == peak ? 1 : pykls_exp(((double)candidate->logit - peak) / temp);
}

static double total_weight(const pykls_candidate *data, size_t count, float peak, double temp) {
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        total += weight(&data[i], peak, temp);
    }
    return total;
}

// How many from the front it takes to pass this share of the weight.
static size_t passing(const pykls_candidate *data, size_t count, float peak, double temp,
                      double share) {
    const double wanted = share * total_weight(data, count, peak, temp);
    size_t taken = 0;
    for (double sum = 0; taken < count && (taken == 0 || sum <= wanted); taken++) {
        sum += weight(&data[taken], peak, temp);
    }
    return taken;
}

static size_t typical(pykls_candidate *data, size_t count, double share) {
    const float peak = data[0].logit;
    double mean = 0;
    for (size_t i = 0; i < count && peak <= FLT_MAX; i++) {
        mean += weight(&data[i], peak, 1) * data[i].logit;
    }
    mean /= total_weight(data, count, peak, 1);
    // A surprise lies as far from the entropy as its logit does from the mean logit.
    for (size_t i = 0; i < count; i++) {
        data[i].p = (float)fabs(data[i].logit - mean);
    }
    qsort(data, count, sizeof *data, least_p_first);
    count = passing(data, count, peak, 1, share);
    qsort(data, count, sizeof *data, best_first);
    return count;
}

static size_t at_least(const pykls_candidate *data, size_t count, double least_weight) {
    size_t kept = 1;
    while (kept < count && weight(&data[kept], data[0].logit, 1) >= least_weight) {
        kept++;
    }
    return kept;
}

static size_t truncate_plainly(const pykls_sampling_params *params, pykls_candidate *data,
                               size_t count) {
    if (params->typical_p < 1) {
        count = typical(data, count, params->typical_p);
    }
    if (params->top_p < 1) {
        count = passing(data, count, data[0].logit, 1, params->top_p);
    }
    return at_least(data, count, params->min_p);
}

// Of the logits that are not ruled out.
static double variance(const pykls_candidate *data, size_t size) {
    double count = 0, sum = 0, squares = 0;
    for (size_t i = 0; i < size; i++) {
        count += data[i].logit >= -FLT_MAX;
        sum += data[i].logit >= -FLT_MAX ? data[i].logit : 0;
    }
    for (size_t i = 0; i < size; i++) {
        const double distance = data[i].logit >= -FLT_MAX ? data[i].logit - sum / count : 0;
        squares += distance * distance;
    }
    return squares / count;
}

static size_t near_the_best(const pykls_candidate *data, size_t count, double squared_reach) {
    for (size_t i = 1; i < count; i++) {
        const double distance = (double)data[0].logit - data[i].logit;
        if (distance * distance > squared_reach) {
            return i;
        }
    }
    return count;
}

// How many XTC takes from the front: all that reach the threshold, but for the last of them.
static size_t top_choices(pykls_picker *picker, const pykls_candidate *data, size_t count) {
    const float chance = picker->params.xtc_probability, threshold = picker->params.xtc_threshold;
    if (chance <= 0 || threshold > 0.5f || next_uniform(&picker->random) >= chance) {
        return 0;
    }
    return at_least(data, count, threshold * total_weight(data, count, data[0].logit, 1)) - 1;
}

// It rises with the entropy, as a share of the most that `listed` candidates can have.
static double dynamic_temp(const pykls_sampling_params *params, const pykls_candidate *data,
                           size_t count, size_t listed) {
    double total = 0, weighted_logs = 0;
    for (size_t i = 0; i < count; i++) {
        const double each = weight(&data[i], data[0].logit, 1);
        total += each;
        weighted_logs += each > 0 ? each * pykls_log(each) : 0;
    }
    const double entropy = pykls_log(total) - weighted_logs / total;
    const double exponent = params->dynatemp_exponent, range = params->dynatemp_range;
    const double rise = entropy > 0
                            ? pykls_exp(exponent * pykls_log(entropy / pykls_log((double)listed)))
                            : exponent == 0;
    const double low = params->temp > range ? params->temp - range : 0;
    return low + (params->temp + range - low) * rise;
}

// Fits Zipf's law to the best, and keeps as many as then give the wanted surprise.
static size_t mirostat_v1(const pykls_candidate *data, size_t count, size_t n_vocab, double limit) {
    double products = 0, squares = 0;
    for (size_t i = 0; i + 1 < count && i + 1 < MIROSTAT_M; i++) {
        const double step = pykls_log((double)(i + 2) / (double)(i + 1));
        products += step * ((double)data[i].logit - data[i + 1].logit);
        squares += step * step;
    }
    const double slope = products / squares, excess = slope - 1;
    const double ratio = excess / (1 - pykls_exp(-excess * pykls_log((double)n_vocab)));
    if (!(ratio > 0 && ratio < DBL_MAX)) {
        return 1;
    }
    const double kept = pykls_exp((pykls_log(ratio) + limit * PYKLS_LN_2) / slope);
    return kept < 1 ? 1 : kept < (double)count ? (size_t)kept : count;
}

void pykls_pick(pykls_picker *picker, pykls_candidates *candidates) {
    const pykls_sampling_params *params = &picker->params;
    pykls_candidate *data = candidates->data;
    const int32_t mirostat = params->temp > 0 ? params->mirostat_mode : 0;
    const bool is_plain = params->temp > 0 && !mirostat;
    const size_t size = candidates->size;
    const bool has_top_k = is_plain && params->top_k > 0 && (size_t)params->top_k < size;
    const size_t wanted = has_top_k ? (size_t)params->top_k : size;
    const double sigmas = is_plain ? params->top_n_sigma : 0;
    const double squared_reach = sigmas > 0 ? sigmas * sigmas * variance(data, size) : INFINITY;
    size_t count = top_k(data, size, wanted);
    candidates->selected = -1;
    if (!count) {
        return;
    }
    double temp = 1;
    if (is_plain) {
        count = truncate_plainly(params, data, near_the_best(data, count, squared_reach));
        // llama.cpp lists the candidates that are ruled out until one of these three drops them.
        const bool is_cut = params->typical_p < 1 || params->top_p < 1 || params->min_p > 0;
        const size_t listed = is_cut ? count : wanted, excluded = top_choices(picker, data, count);
        data += excluded;
        count -= excluded;
        temp = params->dynatemp_range > 0 ? dynamic_temp(params, data, count, listed - excluded)
                                          : params->temp;
    } else if (mirostat == 1) {
        count = mirostat_v1(data, count, size, picker->mu);
    } else if (mirostat) {
        const double least_p = pykls_exp(-picker->mu * PYKLS_LN_2);
        count = at_least(data, count, least_p * total_weight(data, count, data[0].logit, 1));
    }
    const float peak = data[0].logit;
    const size_t chosen = passing(data, count, peak, temp, next_uniform(&picker->random)) - 1;
    if (mirostat) {
        const double p = weight(&data[chosen], peak, 1) / total_weight(data, count, peak, 1);
        const double surprise = -pykls_log(p) / PYKLS_LN_2;
        picker->mu -= params->mirostat_eta * (surprise - params->mirostat_tau);
    }
    *candidates = (pykls_candidates){data, count, (int64_t)chosen, true};
}

double pykls_natural_log(double positive) {
    return pykls_log(positive);
}

double pykls_log_sum_exp(const float *values, size_t count) {
    double peak = -INFINITY, total = 0;
    for (size_t i = 0; i < count; i++) {
        peak = values[i] > peak ? values[i] : peak;
    }
    for (size_t i = 0; i < count; i++) {
        total += pykls_exp(values[i] - peak);
    }
    return total > 0 ? peak + pykls_log(total) : peak;
}
