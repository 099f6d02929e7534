// The inner loops of a batch: a few unpacked rows of weights by a few tokens, in registers.

#ifndef PYKLS_SIMD_TILES_H
#define PYKLS_SIMD_TILES_H

#include "simd_floats.h"

enum { TILE_ROWS = TILE_VECTORS * VECTOR_ROWS, CODES = 2 * PYKLS_WIDTH };

// The bytes of each token that a tile takes at a time. All its tokens' should fit the L1 cache.
enum { SLICE_BYTES = 2048 };

typedef float tile_lanes[TILE_TOKENS][TILE_VECTORS][LANES];

// A stretch of a tile's operands. The rows of weights take turns, 256 bits or one scale at a time.
typedef struct {
    const void *weights;
    const float *scales;
    const void *in[TILE_TOKENS];
    int64_t start, end;
    const int32_t *pairings, *token_pairings; // see k_tile; the rows and the tokens take turns
} tile_operands;

// Adds the stretch's terms to the lanes, which the first stretch does not read.
typedef void (*tile_kernel)(const tile_operands *of, tile_lanes lanes);

#define FOR_TILE(token, v) PYKLS_UNROLLED(token, tokens) PYKLS_UNROLLED(v, TILE_VECTORS)
#define INTEGERS(of, at, v)                                                                        \
    i16v_load((const int16_t *)(of)->weights + (at) * TILE_ROWS + (v) * 2 * LANES)
#define SUMS_SO_FAR(of, lanes) ((of)->start ? f32v_load(lanes) : f32v_set1(0))
#define CODES_OF(of, token, at) i16v_repeat((const int16_t *)(of)->in[token] + (at))

PYKLS_INLINE void float_tile(int unused, int tokens, const tile_operands *of, tile_lanes lanes) {
    (void)unused;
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

// If the scales are powers of two, their products are exact, and so may be fused with the addition.
PYKLS_INLINE void flat_tile(bool is_fused, int tokens, const tile_operands *of, tile_lanes lanes) {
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
                const f32v d = f32v_spread(scales + v * VECTOR_ROWS);
                terms[token][v] = is_fused ? f32v_fma(sums[token][v], terms[token][v], d)
                                           : f32v_mul(terms[token][v], d);
                PYKLS_PIN(terms[token][v]);
            }
            FOR_HALF(token, v) {
                sums[token][v] =
                    is_fused ? terms[token][v] : f32v_add(sums[token][v], terms[token][v]);
                PYKLS_PIN(sums[token][v]);
            }
        }
        FOR_HALF(token, v) {
            f32v_store(lanes[token][first + v], sums[token][v]);
        }
    }
}

PYKLS_INLINE void add_chunk(int paired, int tokens, const tile_operands *of, int64_t at,
                            dotv dots[TILE_TOKENS][TILE_VECTORS]) {
    if (!paired) { // a half at a time, which leaves registers for more tokens
        PYKLS_UNROLLED(half, 2) {
            i16v weights[TILE_VECTORS];
            PYKLS_UNROLLED(v, TILE_VECTORS) {
                weights[v] = INTEGERS(of, at + half * CODES, v);
                PYKLS_PIN(weights[v]);
            }
            FOR_TILE(token, v) {
                dots[token][v] =
                    dotv_add(dots[token][v], weights[v], CODES_OF(of, token, at + half * CODES));
                PYKLS_PIN(dots[token][v]);
            }
        }
        return;
    }
    i16v evens[TILE_VECTORS], odds[TILE_VECTORS];
    PYKLS_UNROLLED(v, TILE_VECTORS) {
        evens[v] = INTEGERS(of, at, v), odds[v] = INTEGERS(of, at + CODES, v);
        PYKLS_PIN(evens[v]);
        PYKLS_PIN(odds[v]);
    }
    PYKLS_UNROLLED(token, tokens) {
        i16v even = CODES_OF(of, token, at), odd = CODES_OF(of, token, at + CODES);
        PYKLS_PIN(even);
        PYKLS_PIN(odd);
        PYKLS_UNROLLED(i, TILE_VECTORS) {
            const int v = TILE_VECTORS - 1 - i;
            dotv *sum = &dots[token][v];
            *sum = v < paired ? dotv_add(*sum, i16v_add(evens[v], odd), i16v_add(odds[v], even))
                              : dotv_add(*sum, evens[v], even);
            PYKLS_PIN(*sum);
        }
        PYKLS_UNROLLED(i, TILE_VECTORS - paired) {
            dots[token][paired + i] = dotv_add(dots[token][paired + i], odds[paired + i], odd);
            PYKLS_PIN(dots[token][paired + i]);
        }
    }
}

// The tile for k-quants. Its first `paired` vectors take half the multiplications, by Winograd's
// inner product (1968):
//
//     w0 c0 + w1 c1 = (w0 + c1) (w1 + c0) - w0 w1 - c0 c1
//
// The last two terms, the pairings, are summed once for a row and once for a token. That trades a
// multiplication for two additions, so it gains where more ports can add than multiply. The factors
// fit 16 bits. The sums wrap around, which cancels, since the true sum fits 32 bits.
PYKLS_INLINE void k_tile(int paired, int tokens, const tile_operands *of, tile_lanes lanes) {
    const i32v zero = i32v_from_i16(i16v_set1(0));
    _Alignas(PYKLS_CACHE_LINE) static const tile_lanes ZEROS;
    const int32_t *token_pairings = of->token_pairings;
    for (int64_t start = of->start; start < of->end; start += PYKLS_TILE) {
        const int64_t own = (int64_t)((uint64_t)start / PYKLS_TILE) * TILE_ROWS;
        dotv dots[TILE_TOKENS][TILE_VECTORS];
        FOR_TILE(token, v) {
            const int32_t *pairing = of->pairings + own * PYKLS_WIDTH + v * LANES;
            const i16v theirs = i16v_repeat(token_pairings + token * PYKLS_WIDTH);
            dots[token][v] = dotv_from_lanes(
                v < paired ? i32v_sub(i32v_sub(zero, i32v_load(pairing)), i32v_from_i16(theirs))
                           : zero);
        }
        token_pairings += paired ? tokens * PYKLS_WIDTH : 0;
        PYKLS_UNROLLED(i, PYKLS_TILE / PYKLS_CHUNK) {
            add_chunk(paired, tokens, of, start + i * PYKLS_CHUNK, dots);
        }
        f32v d[TILE_VECTORS];
        PYKLS_UNROLLED(v, TILE_VECTORS) {
            d[v] = f32v_spread(of->scales + own + v * VECTOR_ROWS);
        }
        const float *so_far = start ? **lanes : **ZEROS;
        FOR_TILE(token, v) {
            const f32v terms = f32v_from_i32(dotv_lanes(dots[token][v]));
            const f32v sum = f32v_load(so_far + (token * TILE_VECTORS + v) * LANES);
            f32v_store(lanes[token][v], mul_add(sum, terms, d[v]));
        }
    }
}

// Of a block of a token's codes, or of a vector of a tile's integers.
PYKLS_INLINE i32v pairing_of(const int16_t *block, bool is_token) {
    dotv sum = dotv_from_lanes(i32v_from_i16(i16v_set1(0)));
    PYKLS_UNROLLED(i, PYKLS_TILE / PYKLS_CHUNK) {
        const int16_t *evens = block + i * PYKLS_CHUNK * (is_token ? 1 : TILE_ROWS);
        sum = is_token ? dotv_add(sum, i16v_repeat(evens), i16v_repeat(evens + CODES))
                       : dotv_add(sum, i16v_load(evens), i16v_load(evens + CODES * TILE_ROWS));
    }
    return dotv_lanes(sum);
}

typedef struct {
    int64_t tokens, paired; // the most tokens, and as in k_tile
    tile_kernel of_tokens[7];
} tile_kernels;

#define TILE_KERNEL(name, tile, variant, most, tokens)                                             \
    static void name##_##tokens(const tile_operands *of, tile_lanes lanes) {                       \
        if (tokens <= most) {                                                                      \
            tile(variant, tokens, of, lanes);                                                      \
        }                                                                                          \
    }
// clang-format off
#define TILE_KERNELS(name, tile, variant, most, paired)                                            \
    TILE_KERNEL(name, tile, variant, most, 1) TILE_KERNEL(name, tile, variant, most, 2)            \
    TILE_KERNEL(name, tile, variant, most, 3) TILE_KERNEL(name, tile, variant, most, 4)            \
    TILE_KERNEL(name, tile, variant, most, 5) TILE_KERNEL(name, tile, variant, most, 6)            \
    static const tile_kernels name = {                                                             \
        most, paired, {NULL, name##_1, name##_2, name##_3, name##_4, name##_5, name##_6}}
// clang-format on

TILE_KERNELS(float_tiles, float_tile, 0, TILE_TOKENS, 0);
TILE_KERNELS(flat_tiles, flat_tile, false, TILE_TOKENS, 0);
TILE_KERNELS(fused_tiles, flat_tile, true, TILE_TOKENS, 0);
TILE_KERNELS(k_tiles, k_tile, 0, TILE_TOKENS, 0);
TILE_KERNELS(paired_tiles, k_tile, PAIRED_VECTORS, PAIRED_TOKENS, PAIRED_VECTORS);

#endif
