// The C core of pykls.
//
// Each handle comes from a `_new` or `_clone` call, which returns NULL when memory is short or a
// setting is out of range, and goes back through the matching `_free`, which accepts NULL.
// One thread may use a handle at a time. Nothing here aborts.
//
// cffi reads this file too, less its preprocessor lines.

#ifndef PYKLS_H
#define PYKLS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    PYKLS_OK = 0,
    PYKLS_BAD_ARGUMENT,
    PYKLS_BAD_LOGITS, // NaN, or above 1e30
    PYKLS_NO_MEMORY,
    PYKLS_NO_TOKEN,    // the chain left no token with a usable logit
    PYKLS_BAD_WEIGHTS, // NaN, or beyond 1e9
    PYKLS_BAD_SOURCE,  // the same, in the weights that they were made from
} pykls_status;

enum { PYKLS_MAX_VOCABULARY = 16777216, PYKLS_MAX_NGRAM = 64, PYKLS_MAX_ANCHORS = 4096 };

// ---- Kernels. All give the same bits. ----

// Picks "portable", "avx2", "avxvnni", "avx512vnni" or "neon" for handles made from now on; NULL
// picks the fastest. Fails if this CPU or build lacks them.
pykls_status pykls_kernels_use(const char *name);
const char *pykls_kernels_name(void);
// The names of those that are here, from the slowest on, and then NULL.
const char *pykls_kernels_usable(size_t index);

// ---- A log callback for llama.cpp that keeps each thread's first error, and prints nothing. ----

void pykls_log_record(int level, const char *text, void *unused);
void pykls_log_clear(void);
const char *pykls_log_first_error(void);

// ---- Filter: a steady-state Kalman filter for each logit, or a matrix gain. ----

// docs/format.md says what these mean. Nothing is copied: the struct and its arrays must outlive
// every filter that uses them.
typedef struct {
    int32_t anchor_count;
    int32_t rank;
    int32_t width;
    const int32_t *anchors;
    const float *anchor_means;
    const int8_t *projection; // rank rows of anchor_count
    const float *projection_scales;
    const int8_t *expansion; // width rows of rank
    const float *expansion_scales;
    const int16_t *bias; // one for each token
    float bias_scale;
    float sharpening;
    float tail_offset;
    float limit;
    const void *output_rows; // the model's output matrix, as its file stores it
    size_t row_bytes;
    void (*row_to_float)(const void *row, float *values, int64_t count); // NULL for float rows
} pykls_matrix_gain;

typedef struct pykls_filter pykls_filter;

typedef struct {
    int32_t n_vocab;
    const float *gains;              // one for each token, in (0, 1]; copied
    int32_t active;                  // the most tokens that keep an estimate; 0 for all
    int32_t warmup;                  // steps after a reset that pass logits through
    bool centre;                     // track logits relative to their mean
    const pykls_matrix_gain *matrix; // if not NULL, takes the place of `gains`, and needs `active`
} pykls_filter_settings;

pykls_filter *pykls_filter_new(const pykls_filter_settings *settings);
pykls_filter *pykls_filter_clone(const pykls_filter *filter);
void pykls_filter_free(pykls_filter *filter);
void pykls_filter_reset(pykls_filter *filter);
// Both arrays hold n_vocab values. A failure changes neither the filter nor `filtered`.
pykls_status pykls_filter_step(pykls_filter *filter, const float *logits, float *filtered);

// ---- Detector: the guard's own e-CUSUM, over the words of the text and in several channels. ----

typedef struct pykls_detector pykls_detector;

enum { PYKLS_CHANNELS = 4 };

typedef struct {
    int32_t ngram;      // how many words, numbers or marks must recur together
    int32_t repeats;    // how often they must have come before
    bool reads_numbers; // a number that neither stands still nor counts is new
    double baseline;    // mu_0, in [0, 1)
    double threshold;   // tau
} pykls_channel;

typedef struct {
    double scores[PYKLS_CHANNELS];
    double suspicion;     // the largest statistic, over its threshold
    int32_t onset;        // tokens before the stretch that gave that evidence; all, if none did
    int32_t suspect_from; // tokens before the repeats that the text is in; all, if it is in none
    int32_t
        stale_from; // tokens up to the latest new word. Numbers, tags and emoji are each one word
} pykls_finding;

// `plain` and `reasoning` hold PYKLS_CHANNELS each, with the same n-gram lengths.
pykls_detector *pykls_detector_new(const pykls_channel *plain, const pykls_channel *reasoning);
void pykls_detector_free(pykls_detector *detector);
// Forgets the evidence so far, as after an alarm.
void pykls_detector_restart(pykls_detector *detector);
// Takes a token's text. Once reasoning has ended, the answer may say it all again.
pykls_status pykls_detector_step(pykls_detector *detector, const char *piece, size_t size,
                                 bool is_reasoning);
// Returns to the exact state after the first `length` tokens of the answer.
pykls_status pykls_detector_rewind(pykls_detector *detector, int32_t length);
pykls_finding pykls_detector_finding(const pykls_detector *detector);

// ---- Monitor: the e-CUSUM paper's detector, over repeated tokens and entropy spikes. ----

typedef struct pykls_monitor pykls_monitor;

typedef struct {
    int32_t ngram;  // how many tokens must recur together
    int32_t window; // how many recent tokens the repeated share is taken over
    double repetition_weight;
    double entropy_weight;
    double spike_deviations; // a spike lies this many deviations above the recent mean entropy
    double baseline;         // mu_0, in [0, 1)
    double bet;              // lambda, in (0, 1]
    double threshold;        // tau
    bool floored;
} pykls_monitor_settings;

typedef struct {
    double score;
    double statistic;
    bool alarm; // the statistic starts again from zero after an alarm
} pykls_reading;

pykls_monitor *pykls_monitor_new(const pykls_monitor_settings *settings);
void pykls_monitor_free(pykls_monitor *monitor);
// `entropy` is in nats, of the distribution that `token` was drawn from.
pykls_status pykls_monitor_step(pykls_monitor *monitor, int32_t token, double entropy);
// Returns to the exact state after the first `length` tokens.
pykls_status pykls_monitor_rewind(pykls_monitor *monitor, int32_t length);
pykls_reading pykls_monitor_reading(const pykls_monitor *monitor);

// ---- Sampling, around the samplers of llama.cpp. ----

typedef struct pykls_llama_sampler pykls_llama_sampler;
typedef struct pykls_scanner pykls_scanner;

// These two mirror llama_token_data and llama_token_data_array.
typedef struct {
    int32_t id;
    float logit;
    float p;
} pykls_candidate;

typedef struct {
    pykls_candidate *data;
    size_t size;
    int64_t selected;
    bool sorted;
} pykls_candidates;

enum { PYKLS_SAMPLER_SLOTS = 32 };

// We do not link libllama, so the caller hands over the functions that we need.
typedef struct {
    pykls_llama_sampler *(*sampler_init)(const void *iface, void *ctx);
    void (*sampler_apply)(pykls_llama_sampler *sampler, pykls_candidates *candidates);
    void (*sampler_accept)(pykls_llama_sampler *sampler, int32_t token);
} pykls_host;

// Clones `filter`, which may be NULL.
pykls_scanner *pykls_scanner_new(int32_t n_vocab, const pykls_filter *filter,
                                 bool measures_entropy);
void pykls_scanner_free(pykls_scanner *scanner);
void pykls_scanner_reset(pykls_scanner *scanner);
// Fills `candidates->data` with the filtered logits, and returns their entropy in nats, or 0.
// A `shortlist` above 0 promises that only so many of the best count, so it may omit the others.
double pykls_scanner_fill(pykls_scanner *scanner, const float *logits, size_t shortlist,
                          pykls_candidates *candidates);

// As llama.cpp's samplers of these names, in llama-cpp-python's order.
typedef struct {
    float temp; // below 0, all else is ignored
    int32_t top_k;
    float top_p, min_p, typical_p;
    int32_t mirostat_mode;
    float mirostat_tau, mirostat_eta;
    float top_n_sigma, xtc_probability, xtc_threshold, dynatemp_range, dynatemp_exponent;
} pykls_sampling_params;

// Picks a token with the same bits on every platform. It goes last in a chain.
pykls_llama_sampler *pykls_picker_new(const pykls_host *host, const pykls_sampling_params *params,
                                      uint32_t seed);
// DRY with the same bits on every platform. llama.cpp's sampler finds the repeats, in integers, but
// prices them with libm. So it runs between these two, with a multiplier of 1 and the base below:
// the first sets the logits aside, and the second reads each repeat's length off its penalty.
float pykls_dry_counting_base(void);
pykls_llama_sampler *pykls_dry_begin_new(const pykls_host *host);
pykls_llama_sampler *pykls_dry_end_new(const pykls_host *host, float multiplier, float base);
// The same bits on every platform.
double pykls_natural_log(double positive);
double pykls_log_sum_exp(const float *values, size_t count);

// Unlike llama_sampler_sample, it fails rather than accept a token that the chain ruled out, which
// would make a grammar abort the process.
pykls_status pykls_chain_draw(const pykls_host *host, pykls_llama_sampler *to_apply,
                              pykls_llama_sampler *to_accept, pykls_candidates *candidates,
                              int32_t *token);

// ---- Requantizing with power-of-two scales. Any number of threads may call these at once. ----

// ggml's numbers. The float types are only read.
enum {
    PYKLS_F32 = 0,
    PYKLS_F16 = 1,
    PYKLS_Q4_0 = 2,
    PYKLS_Q4_1 = 3,
    PYKLS_Q5_0 = 6,
    PYKLS_Q5_1 = 7,
    PYKLS_Q8_0 = 8,
    PYKLS_Q2_K = 10,
    PYKLS_Q3_K = 11,
    PYKLS_Q4_K = 12,
    PYKLS_Q5_K = 13,
    PYKLS_Q6_K = 14,
    PYKLS_IQ2_XXS = 16,
    PYKLS_IQ2_XS = 17,
    PYKLS_IQ3_XXS = 18,
    PYKLS_IQ1_S = 19,
    PYKLS_IQ4_NL = 20,
    PYKLS_IQ3_S = 21,
    PYKLS_IQ2_S = 22,
    PYKLS_IQ4_XS = 23,
    PYKLS_IQ1_M = 29,
    PYKLS_BF16 = 30,
    PYKLS_MXFP4 = 39,
};

typedef struct {
    int32_t type;
    const void *data;
} pykls_weights;

typedef struct {
    int64_t count;           // of weights: whole blocks of each type
    pykls_weights current;   // quantized
    pykls_weights source;    // what they were made from; without data, they are their own source
    const float *importance; // NULL, or for each column a value in (0, 1]
    int64_t row_length;
    int64_t first_column;
    int32_t type;
    void *output;
} pykls_requantize_job;

// Sums of squares: of the source, and of how far the old and the new weights lie from it. If the
// weights are their own source, `before` is the error that their steps lead one to expect.
typedef struct {
    double weights;
    double before;
    double after;
} pykls_squares;

// Adds to `squares`.
pykls_status pykls_requantize(const pykls_requantize_job *job, pykls_squares *squares);
// Whether each d, and each dmin of a k-quant, is zero or a power of two of either sign.
bool pykls_scales_are_powers_of_two(pykls_weights weights, size_t bytes);

// ---- Rounding with error feedback. Any number of threads may call these at once. ----

// How many weights of this type share a step, or 0 if we cannot write it.
int32_t pykls_group_length(int32_t type);
// The d and dmin of each block of 256 weights of a k-quant.
void pykls_choose_block_scales(int32_t type, bool pow2, const float *weights, int64_t blocks,
                               float *d, float *dmin);

// One group of columns. Each array but `factor` has a value for every row, or a run of such values
// for every column. A weight is step * level - offset.
typedef struct {
    int32_t type;
    bool pow2;
    int64_t rows;
    const float *factor;   // lower triangular, by rows: errors e cost |e factor|^2
    const float *d, *dmin; // of a k-quant's block
    float *weights;        // replaced by their rounded values
    int8_t *levels;
    float *steps, *offsets;
} pykls_group;

void pykls_round_group(const pykls_group *group);
// `count` levels in the file's order, with a step and offset by group and d and dmin by block.
void pykls_pack_levels(int32_t type, int64_t count, const int8_t *levels, const float *steps,
                       const float *offsets, const float *d, const float *dmin, void *output);

// ---- Matrix products in BF16. Call them only if pykls_has_bf16. ----

// An operand's lanes and terms are padded to multiples of these, and each takes two bytes.
enum { PYKLS_BF16_LANES = 48, PYKLS_BF16_TERMS = 32 };

typedef struct {
    const uint32_t *a, *b; // packed, with a lane for each row and for each column of the sums
    float *sums;
    int64_t rows, columns, terms, stride;
    bool adds; // to what the sums hold
} pykls_bf16_product;

bool pykls_has_bf16(void);
// `from` has a row for each lane, or if it is transposed, for each term.
void pykls_bf16_pack(const float *from, int64_t lanes, int64_t terms, bool is_transposed,
                     uint32_t *to);
void pykls_bf16_multiply(const pykls_bf16_product *product);

// ---- Exact mode. ----

enum { PYKLS_ARITHMETIC_VERSION = 1 };

// Memory, and something that computes in it. Only the engine itself follows its addresses.
typedef struct pykls_engine {
    const char *name;
    void *(*allocate)(size_t bytes);
    void (*release)(void *address);
    bool (*write)(void *address, const void *from, size_t bytes);
    bool (*read)(void *to, const void *address, size_t bytes);
    bool (*fill)(void *address, uint8_t value, size_t bytes);
    bool (*run)(const struct pykls_engine *engine, const void *steps, size_t count);
    const void *cpu_kernels; // NULL unless its memory is this process's own
    // Either may be NULL.
    const char *(*last_error)(void); // of this thread
    size_t (*free_bytes)(void);
} pykls_engine;

// By the name of its kernels. NULL if this CPU or build lacks them.
const pykls_engine *pykls_cpu_engine(const char *name);
size_t pykls_step_bytes(void);
// A check is a fixed run of one operation on one type. Its golden hash is what the arithmetic
// gives.
size_t pykls_check_count(void);
const char *pykls_check_name(size_t index);
uint64_t pykls_check_golden(size_t index);
// The hash that this engine gives, or 0 if it fails.
uint64_t pykls_check_digest(const pykls_engine *engine, size_t index);
// Whether this thread rounds each operation to the nearest float, and keeps subnormal numbers.
bool pykls_floats_are_standard(void);
// Sets `out`, of `tokens` rows, to the matmul of `rows` rows of weights with the rows of `in`.
pykls_status pykls_exact_mul_mat(const pykls_engine *engine, pykls_weights weights, int64_t rows,
                                 int64_t length, const float *in, int64_t tokens, float *out);

// We do not link ggml either. csrc/exact/ggml/layouts.h lists the functions that we need.
typedef void *(*pykls_lookup)(const char *name);

// A ggml device that is not registered, and is never freed. NULL if we do not know this ggml.
void *pykls_device_new(const pykls_engine *engine, pykls_lookup lookup);
void *pykls_device_buffer_type(void *device);
// A callback for llama.cpp's scheduler, which notices nodes that went to another device.
bool pykls_device_watch(void *tensor, bool is_asking, void *device);
// The first reason, on this thread, why a graph could not be exact. Empty if there was none.
const char *pykls_device_refusal(void);
void pykls_device_forget_refusal(void);

#endif
