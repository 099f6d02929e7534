// The operations that take one row at a time. Every engine compiles this same text.

#ifndef PYKLS_ROWS_H
#define PYKLS_ROWS_H

#include "../../elementary.h"
#include "team.h"
#include "weights.h"

enum { FLOAT_INFINITY = 0x7f800000, FLOAT_NAN = 0x7fc00000 };

PYKLS_SHARED int32_t magnitude_bits(float value) {
    return (int32_t)(pykls_fp32_to_bits(value) & 0x7fffffff);
}

PYKLS_SHARED float *floats_at(const pykls_view *view, pykls_place at) {
    return (float *)pykls_at(view, at.i1, at.i2, at.i3);
}

// A number that is out of range is taken for 0, so that no step leaves its memory.
PYKLS_SHARED int64_t row_number(const pykls_view *numbers, int64_t index, int64_t rows) {
    const int64_t number = numbers->type == PYKLS_I64 ? ((const int64_t *)numbers->data)[index]
                                                      : ((const int32_t *)numbers->data)[index];
    return number >= 0 && number < rows ? number : 0;
}

PYKLS_SHARED void get_row(const pykls_step *step, int64_t row) {
    const pykls_view *table = &step->src[0];
    const uint8_t *from = pykls_at(table, row_number(&step->src[1], row, table->ne[1]), 0, 0);
    float *out = (float *)pykls_row(&step->dst, row);
    const int64_t length = step->dst.ne[0];
    FOR_SHARE(i, length) {
        out[i] = dequantize_weight(step, from, i);
    }
}

PYKLS_SHARED void set_row(const pykls_step *step, int64_t row) {
    const float *in = (const float *)pykls_row(&step->src[0], row);
    const int64_t number = row_number(&step->src[1], row, step->dst.ne[1]);
    uint16_t *out = (uint16_t *)pykls_at(&step->dst, number, 0, 0);
    const int64_t length = step->dst.ne[0];
    FOR_SHARE(i, length) {
        out[i] = pykls_fp32_to_fp16(in[i]);
    }
}

PYKLS_SHARED void norm(const pykls_step *step, const float *in, float *out, int64_t length) {
    float sums[PYKLS_WIDTH] = {0}, squares[PYKLS_WIDTH] = {0}, mean = 0;
    if (step->op == PYKLS_NORM) {
        for (int64_t i = 0; i < length; i += PYKLS_WIDTH) {
            FOR_LANES(lane) {
                sums[SLOT(lane)] += in[i + lane];
            }
        }
        mean = add_shared_lanes(sums) / (float)length;
    }
    for (int64_t i = 0; i < length; i += PYKLS_WIDTH) {
        FOR_LANES(lane) {
            squares[SLOT(lane)] += (in[i + lane] - mean) * (in[i + lane] - mean);
        }
    }
    const float scale = 1 / sqrtf(add_shared_lanes(squares) / (float)length + step->factor);
    TEAM_WAIT();
    FOR_SHARE(i, length) {
        out[i] = (in[i] - mean) * scale;
    }
}

PYKLS_SHARED void binary_op(const pykls_step *step, pykls_place at, const float *in, float *out) {
    const pykls_view *second = &step->src[1];
    const pykls_place repeated = {at.i1 % second->ne[1], at.i2 % second->ne[2],
                                  at.i3 % second->ne[3]};
    const float *other = floats_at(second, repeated);
    const int64_t length = step->dst.ne[0];
    if (step->op == PYKLS_ADD) {
        FOR_SHARE(i, length) {
            out[i] = in[i] + other[i];
        }
    } else if (step->op == PYKLS_MUL) {
        FOR_SHARE(i, length) {
            out[i] = in[i] * other[i];
        }
    } else {
        FOR_SHARE(i, length) {
            out[i] = in[i] / (1 + pykls_exp_float(-in[i])) * other[i];
        }
    }
}

// The usual tanh form, written as x times a sigmoid.
PYKLS_SHARED void gelu(const float *in, float *out, int64_t length) {
    FOR_SHARE(i, length) {
        const float x = in[i], inner = 1.59576912f * x * (1 + 0.044715f * (x * x));
        out[i] = x / (1 + pykls_exp_float(-inner));
    }
}

PYKLS_SHARED void rope_cache_init(const pykls_step *step, int64_t token) {
    float *out = (float *)pykls_row(&step->dst, token);
    const float *freq_factors = (const float *)step->src[1].data;
    const int64_t pairs = step->dst.ne[0] / 2;
    const double position = ((const int32_t *)step->src[0].data)[token] * (double)step->factor;
    const double fall = -pykls_log(step->term) / (double)pairs;
    FOR_SHARE(pair, pairs) {
        const double theta = position * pykls_exp(fall * (double)pair);
        pykls_cos_sin(freq_factors ? theta / freq_factors[pair] : theta, &out[pair],
                      &out[pairs + pair]);
    }
}

PYKLS_SHARED void rotate_pairs(const float *in, const float *cache, int64_t pairs, int64_t spacing,
                               int64_t distance, float *out) {
    FOR_SHARE(pair, pairs) {
        const float x = in[pair * spacing], y = in[pair * spacing + distance];
        const float cosine = cache[pair], sine = cache[pairs + pair];
        out[pair * spacing] = x * cosine - y * sine;
        out[pair * spacing + distance] = x * sine + y * cosine;
    }
}

PYKLS_SHARED void rope(const pykls_step *step, int64_t token, const float *in, float *out) {
    const float *cache = (const float *)pykls_row(&step->src[1], token);
    const int64_t pairs = step->src[1].ne[0] / 2, n_pass = step->dst.ne[0] - 2 * pairs;
    if (step->is_neox) {
        rotate_pairs(in, cache, pairs, 1, pairs, out);
    } else {
        rotate_pairs(in, cache, pairs, 2, 1, out);
    }
    FOR_SHARE(i, n_pass) {
        out[2 * pairs + i] = in[2 * pairs + i];
    }
}

PYKLS_SHARED int32_t code_of(float scaled) {
    const int32_t code = (int32_t)pykls_round(scaled);
    return max_i32(-PYKLS_MAX_CODE, -max_i32(-PYKLS_MAX_CODE, -code));
}

PYKLS_SHARED void quantize_chunk(const float *in, float scale, int64_t chunk,
                                 pykls_activations to) {
    int32_t codes[PYKLS_CHUNK], first = 0, second = 0;
    for (int i = 0; i < PYKLS_CHUNK; i++) {
        codes[i] = scale > 0 ? code_of(in[chunk * PYKLS_CHUNK + i] * scale) : 0;
    }
    for (int i = 0; i < PYKLS_CHUNK / 2; i++) {
        to.codes[chunk * PYKLS_CHUNK + i] = (int16_t)codes[2 * i];
        to.codes[chunk * PYKLS_CHUNK + PYKLS_CHUNK / 2 + i] = (int16_t)codes[2 * i + 1];
        first += codes[i];
        second += codes[PYKLS_CHUNK / 2 + i];
    }
    to.sums16[2 * chunk] = (float)first;
    to.sums16[2 * chunk + 1] = (float)second;
    to.sums32[chunk] = (float)(first + second);
}

PYKLS_SHARED void quantize_row(const pykls_step *step, int64_t row) {
    const float *in = (const float *)pykls_row(&step->src[0], row);
    const int64_t length = step->src[0].ne[0], chunks = length / PYKLS_CHUNK;
    const pykls_activations to = pykls_activations_at(pykls_row(&step->dst, row), length);
    int32_t peak = 0;
    FOR_SHARE(i, length) {
        peak = max_i32(peak, magnitude_bits(in[i]));
    }
    peak = team_max(peak);
    // The largest magnitude comes to lie from 2^13 to 2^14.
    const int32_t exponent = max_i32((peak >> 23) - 127, -100) - 13;
    const float scale = peak < FLOAT_INFINITY ? pykls_power_of_two(-exponent) : 0;
    FOR_SHARE(chunk, chunks) {
        quantize_chunk(in, scale, chunk, to);
    }
    if (MEMBER == 0) {
        memset(to.sums16 + 2 * chunks, 0, (size_t)(to.sums32 - to.sums16 - 2 * chunks) * 4);
        memset(to.sums32 + chunks, 0, (size_t)(to.unit - to.sums32 - chunks) * 4);
        *to.unit = scale > 0 ? pykls_power_of_two(exponent) : pykls_fp32_from_bits(FLOAT_NAN);
    }
}

// For operations whose output has the shape of their first input.
PYKLS_SHARED void map_row(const pykls_step *step, int64_t row) {
    const pykls_place at = pykls_place_of(&step->dst, row);
    const float *in = floats_at(&step->src[0], at);
    float *out = floats_at(&step->dst, at);
    const int64_t length = step->dst.ne[0];
    const float factor = step->factor, term = step->term;
    switch (step->op) {
    case PYKLS_SCALE:
        FOR_SHARE(i, length) {
            out[i] = in[i] * factor + term;
        }
        break;
    case PYKLS_RMS_NORM:
    case PYKLS_NORM:
        norm(step, in, out, length);
        break;
    case PYKLS_GELU:
        gelu(in, out, length);
        break;
    case PYKLS_ROPE:
        rope(step, at.i2, in, out);
        break;
    default:
        binary_op(step, at, in, out);
    }
}

// Any operation but a matmul or attention.
PYKLS_SHARED void run_row(const pykls_step *step, int64_t row) {
    switch (step->op) {
    case PYKLS_GET_ROWS:
        get_row(step, row);
        break;
    case PYKLS_SET_ROWS:
        set_row(step, row);
        break;
    case PYKLS_ROPE_CACHE:
        rope_cache_init(step, row);
        break;
    case PYKLS_QUANTIZE:
        quantize_row(step, row);
        break;
    default:
        map_row(step, row);
    }
}

#endif
