// A warp takes an item, and runs the text that the CPU's reference runs. Only matmuls differ.

#ifndef PYKLS_CUDA_KERNELS_CUH
#define PYKLS_CUDA_KERNELS_CUH

#include "../arithmetic/attention.h"

enum { WARPS_PER_BLOCK = 4, ROWS_PER_WARP = TEAM_SIZE / PYKLS_WIDTH };

#define OWN_WARP ((int64_t)blockIdx.x * WARPS_PER_BLOCK + threadIdx.x / TEAM_SIZE)
#define FOR_ITEMS(item, count)                                                                     \
    for (int64_t item = OWN_WARP; item < (count); item += (int64_t)gridDim.x * WARPS_PER_BLOCK)

PYKLS_SHARED float float_lane(int32_t type, const uint8_t *row, const float *in, int64_t length,
                              int lane) {
    float sum = 0;
    for (int64_t i = lane; i < length; i += PYKLS_WIDTH) {
        sum += float_weight(type, row, i) * in[i];
    }
    return sum;
}

// A lane's four neighbours lie in one group.
PYKLS_SHARED int32_t dot4(const pykls_layout *layout, const uint8_t *block, int first,
                          const int16_t *codes) {
    int32_t sum = 0;
    for (int i = 0; i < 4; i++) {
        const int level = layout->type == PYKLS_Q8_0 ? (int8_t)block[2 + first + i]
                                                     : level_of(layout, block, first + i);
        sum += level * codes[i % 2 * 16 + i / 2];
    }
    return sum * group_factor(layout, block, first / layout->group_length, false);
}

PYKLS_SHARED float integer_lane(const pykls_layout *layout, const uint8_t *row,
                                pykls_activations in, int length, int lane) {
    float sum = 0, offsets = 0;
    const uint8_t *block = row;
    for (int start = 0; start < length; start += layout->blck_size) {
        int32_t integer = 0;
        for (int at = 0; at < layout->blck_size; at += PYKLS_CHUNK) {
            integer += dot4(layout, block, at + 4 * lane, in.codes + start + at + 2 * lane);
        }
        sum += (float)integer * fp16_at(block + layout->d_at);
        block += layout->type_size;
    }
    const int groups = layout->has_mins ? length / layout->group_length : 0;
    const int groups_per_block = layout->blck_size / layout->group_length;
    const float *sums = layout->group_length == 16 ? in.sums16 : in.sums32;
    for (int group = lane; group < groups; group += PYKLS_WIDTH) {
        block = row + group / groups_per_block * layout->type_size;
        offsets += group_offset(layout, block, group % groups_per_block) * sums[group];
    }
    return sum + offsets;
}

// An item is four rows and a token. Eight threads share a row, each with one lane.
static __global__ void mul_mat(const __grid_constant__ pykls_step step, int64_t items) {
    const pykls_view *weights = &step.src[0];
    const int64_t length = weights->ne[0], rows = weights->ne[1], tokens = pykls_nrows(&step.dst);
    const int lane = MEMBER % PYKLS_WIDTH;
    const bool is_float = pykls_is_float(weights->type);
    FOR_ITEMS(item, items) {
        const int64_t row = item / tokens * ROWS_PER_WARP + MEMBER / PYKLS_WIDTH,
                      token = item % tokens;
        const uint8_t *from = pykls_at(weights, row < rows ? row : 0, 0, 0);
        uint8_t *in = pykls_row(&step.src[1], token);
        const pykls_activations codes = pykls_activations_at(in, length);
        const float own = is_float
                              ? float_lane(weights->type, from, (const float *)in, length, lane)
                              : integer_lane(&step.layout, from, codes, (int)length, lane);
        const float sum = add_shared_lanes(&own);
        if (lane == 0 && row < rows) {
            ((float *)pykls_row(&step.dst, token))[row] = is_float ? sum : sum * *codes.unit;
        }
    }
}

static __global__ void flash_attn(const __grid_constant__ pykls_step step, int64_t items,
                                  float *scores) {
    FOR_ITEMS(item, items) {
        flash_attn_ref(&step, item, scores + OWN_WARP * step.src[3].ne[0]);
    }
}

static __global__ void map_rows(const __grid_constant__ pykls_step step, int64_t items) {
    FOR_ITEMS(item, items) {
        run_row(&step, item);
    }
}

#endif
