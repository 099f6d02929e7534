// The inner loops of a batch: a few unpacked rows of weights by a few tokens, in registers.

#ifndef PYKLS_SIMD_TILES_H
#define PYKLS_SIMD_TILES_H

#include "simd_floats.h"

enum { TILE_ROWS = TILE_VECTORS * VECTOR_ROWS, CODES = 2 * PYKLS_WIDTH };

// The bytes of each token that a tile takes at a time. All its tokens' should fit the L1 cache.
enum { SLICE_BYTES = 2048, SLICE_BLOCKS = SLICE_BYTES / 2 / PYKLS_TILE };

typedef float tile_lanes[TILE_TOKENS][TILE_VECTORS][LANES];

// A stretch of a tile's operands. The rows of weights take turns, 256 bits or one scale at a time.
typedef struct {
    const void *weights;
    const float *scales;
    const void *in[TILE_TOKENS];
    int64_t start, end;
    const int32_t *pairings; // these two are for simd_winograd.h
    i32v token_pairings[SLICE_BLOCKS][TILE_TOKENS];
} tile_operands;

// Adds the stretch's terms to the lanes, which the first stretch does not read.
typedef void (*tile_kernel)(const tile_operands *of, tile_lanes lanes);

#define FOR_TILE(token, v) PYKLS_UNROLLED(token, tokens) PYKLS_UNROLLED(v, TILE_VECTORS)
#define INTEGERS(of, at, v)                                                                        \
    i16v_load((const int16_t *)(of)->weights + (at) * TILE_ROWS + (v) * 2 * LANES)
#define SUMS_SO_FAR(of, lanes) ((of)->start ? f32v_load(lanes) : f32v_set1(0))
#define CODES_OF(of, token, at) i16v_repeat((const int16_t *)(of)->in[token] + (at))

PYKLS_INLINE void float_tile(int tokens, const tile_operands *of, tile_lanes lanes) {
    f32v sums[TILE_TOKENS][TILE_VECTORS];
    FOR_TILE(token, v) {
        sums[token][v] = SUMS_SO_FAR(of, lanes[token][v]);
    }
    for (int64_t at = of->start; at < of->end; at += PYKLS_WIDTH) {
        f32v weights[TILE_VECTORS];
        PYKLS_UNROLLED(v, TILE_VECTORS) {
            weights[v] = f32v_load((const float *)of->weights + at * TILE_ROWS + v * LANES);
        }
        PYKLS_UNROLLED(token, tokens) {
            f32v in = f32v_repeat((const float *)of->in[token] + at);
            PYKLS_PIN(in);
            PYKLS_UNROLLED(v, TILE_VECTORS) {
                sums[token][v] = mul_add(sums[token][v], weights[v], in);
                PYKLS_PIN(sums[token][v]);
            }
        }
    }
    FOR_TILE(token, v) {
        f32v_store(lanes[token][v], sums[token][v]);
    }
}

// Every chunk has a scale, which leaves registers for half of a tile's rows at a time.
enum { FLAT_VECTORS = TILE_VECTORS / 2 };

#define FOR_HALF(token, v) PYKLS_UNROLLED(token, tokens) PYKLS_UNROLLED(v, FLAT_VECTORS)

PYKLS_INLINE void flat_tile(int tokens, const tile_operands *of, tile_lanes lanes) {
    PYKLS_NOT_UNROLLED
    for (int first = 0; first < TILE_VECTORS; first += FLAT_VECTORS) {
        const float *scales =
            of->scales + of->start / PYKLS_CHUNK * TILE_ROWS + first * VECTOR_ROWS;
        f32v sums[TILE_TOKENS][FLAT_VECTORS];
        FOR_HALF(token, v) {
            sums[token][v] = SUMS_SO_FAR(of, lanes[token][first + v]);
        }
        for (int64_t at = of->start; at < of->end; at += PYKLS_CHUNK, scales += TILE_ROWS) {
            // One kind of instruction at a time, which spreads them better over AMD's ports.
            dotv dots[TILE_TOKENS][FLAT_VECTORS];
            f32v terms[TILE_TOKENS][FLAT_VECTORS];
            FOR_HALF(token, v) {
                dots[token][v] = dotv_of(INTEGERS(of, at, first + v), CODES_OF(of, token, at));
                PYKLS_PIN(dots[token][v]);
            }
            FOR_HALF(token, v) {
                dots[token][v] = dotv_add(dots[token][v], INTEGERS(of, at + CODES, first + v),
                                          CODES_OF(of, token, at + CODES));
                PYKLS_PIN(dots[token][v]);
            }
            FOR_HALF(token, v) {
                terms[token][v] = f32v_from_i32(dotv_lanes(dots[token][v]));
                PYKLS_PIN(terms[token][v]);
            }
            FOR_HALF(token, v) {
                terms[token][v] = f32v_mul(terms[token][v], f32v_spread(scales + v * VECTOR_ROWS));
                PYKLS_PIN(terms[token][v]);
            }
            FOR_HALF(token, v) {
                sums[token][v] = f32v_add(sums[token][v], terms[token][v]);
                PYKLS_PIN(sums[token][v]);
            }
        }
        FOR_HALF(token, v) {
            f32v_store(lanes[token][first + v], sums[token][v]);
        }
    }
}

#ifdef USE_WINOGRAD
#include "simd_winograd.h"
#else

#define pair_up(integers, spacing, to) ((void)0)
#define pair_up_tokens(of, tokens) ((void)0)

PYKLS_INLINE void add_dots(int tokens, bool is_first, const tile_operands *of, int64_t at,
                           dotv dots[TILE_TOKENS][TILE_VECTORS]) {
    i16v weights[TILE_VECTORS];
    PYKLS_UNROLLED(v, TILE_VECTORS) {
        weights[v] = INTEGERS(of, at, v);
    }
    PYKLS_UNROLLED(token, tokens) {
        i16v codes = CODES_OF(of, token, at);
        PYKLS_PIN(codes);
        PYKLS_UNROLLED(v, TILE_VECTORS) {
            dotv *sum = &dots[token][v];
            *sum = is_first ? dotv_of(weights[v], codes) : dotv_add(*sum, weights[v], codes);
            PYKLS_PIN(*sum);
        }
    }
}

PYKLS_INLINE void k_tile(int tokens, const tile_operands *of, tile_lanes lanes) {
    const float *scales = of->scales + of->start / PYKLS_TILE * TILE_ROWS;
    f32v sums[TILE_TOKENS][TILE_VECTORS];
    FOR_TILE(token, v) {
        sums[token][v] = SUMS_SO_FAR(of, lanes[token][v]);
    }
    for (int64_t start = of->start; start < of->end; start += PYKLS_TILE, scales += TILE_ROWS) {
        dotv dots[TILE_TOKENS][TILE_VECTORS];
        add_dots(tokens, true, of, start, dots);

        PYKLS_NOT_UNROLLED
        for (int i = 1; i < PYKLS_TILE / CODES; i++) {
            add_dots(tokens, false, of, start + i * CODES, dots);
        }
        FOR_TILE(token, v) {
            const f32v terms = f32v_from_i32(dotv_lanes(dots[token][v]));
            sums[token][v] = mul_add(sums[token][v], terms, f32v_spread(scales + v * VECTOR_ROWS));
            PYKLS_PIN(sums[token][v]);
        }
    }
    FOR_TILE(token, v) {
        f32v_store(lanes[token][v], sums[token][v]);
    }
}

#endif

// A kernel for each number of tokens. Those beyond this set's tile are empty.
#define TILE_KERNEL(tile, tokens)                                                                  \
    static void tile##_##tokens(const tile_operands *of, tile_lanes lanes) {                       \
        if (tokens <= TILE_TOKENS) {                                                               \
            tile(tokens, of, lanes);                                                               \
        }                                                                                          \
    }
// clang-format off
#define TILE_KERNELS(table, tile)                                                                  \
    TILE_KERNEL(tile, 1) TILE_KERNEL(tile, 2) TILE_KERNEL(tile, 3)                                 \
    TILE_KERNEL(tile, 4) TILE_KERNEL(tile, 5) TILE_KERNEL(tile, 6)                                 \
    static const tile_kernel table[] = {                                                           \
        NULL, tile##_1, tile##_2, tile##_3, tile##_4, tile##_5, tile##_6}
// clang-format on

TILE_KERNELS(FLOAT_TILES, float_tile);
TILE_KERNELS(FLAT_TILES, flat_tile);
TILE_KERNELS(K_TILES, k_tile);

#endif
