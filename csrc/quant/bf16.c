// Matrix products in BF16, for the quantizer, on processors that multiply pairs of those at once.
//
// An operand is packed in panels of 16 lanes. A panel has a vector for each pair of terms.

#include "../cpu/simd.h"
#include "../pykls.h"

#ifdef PYKLS_HAS_VNNI

#include <immintrin.h>

PYKLS_TARGET_BEGIN("avx512f,avx512bw,avx512bf16")

enum { PANEL = 16, TILE_PANELS = PYKLS_BF16_LANES / PANEL, TILE_ROWS = 8 }; // 24 sums
enum { BLOCK_ROWS = 256, BLOCK_PAIRS = 512 }; // half of a second-level cache

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t padded(int64_t count, int64_t unit) {
    return (count + unit - 1) / unit * unit;
}

static __mmask16 first_lanes(int64_t count) {
    return count <= 0 ? 0 : (__mmask16)((1u << smaller(count, PANEL)) - 1);
}

static __m512i convert(const float *from, int64_t second, int64_t count, int64_t second_count) {
    const __m512 low = _mm512_maskz_loadu_ps(first_lanes(count), from);
    const __m512 high = _mm512_maskz_loadu_ps(first_lanes(second_count), from + second);
    return PYKLS_AS(__m512i, _mm512_cvtne2ps_pbh(high, low));
}

static void pack_rows(const float *from, int64_t lanes, int64_t terms, uint32_t *to) {
    for (int64_t first = 0; first < padded(lanes, PYKLS_BF16_LANES); first += PANEL) {
        for (int64_t term = 0; term < terms; term += PYKLS_BF16_TERMS, to += PANEL * PANEL) {
            uint32_t pairs[PANEL][PANEL];
            for (int l = 0; l < PANEL; l++) {
                const int64_t left = first + l < lanes ? terms - term : 0;
                const float *row = from + smaller(first + l, lanes - 1) * terms + term;
                _mm512_storeu_si512(pairs[l], convert(row, PANEL, left, left - PANEL));
            }
            PYKLS_UNROLLED(pair, PANEL)
            PYKLS_UNROLLED(l, PANEL) to[pair * PANEL + l] = pairs[l][pair];
        }
    }
}

static void pack_columns(const float *from, int64_t lanes, int64_t terms, uint32_t *to) {
    uint32_t order[PANEL];
    PYKLS_FOR(l, PANEL) order[l] = (uint32_t)(l | (l + PANEL) << 16);
    const int64_t pairs = padded(terms, PYKLS_BF16_TERMS) / 2;
    for (int64_t start = 0; start < pairs; start += PANEL) {
        for (int64_t first = 0; first < padded(lanes, PYKLS_BF16_LANES); first += PANEL) {
            for (int64_t pair = start; pair < start + PANEL; pair++) {
                const int64_t left = lanes - first, even = 2 * pair;
                const __m512i both = convert(from + smaller(even, terms - 1) * lanes + first, lanes,
                                             left * (even < terms), left * (even + 1 < terms));
                _mm512_storeu_si512(to + first * pairs + pair * PANEL,
                                    _mm512_permutexvar_epi16(_mm512_loadu_si512(order), both));
            }
        }
    }
}

// The product's `a`, `b` and `sums` are the tile's own.
static void add_tile(const pykls_bf16_product *p, int64_t panel_length, int64_t pairs) {
    __m512 sums[TILE_ROWS][TILE_PANELS];
    PYKLS_UNROLLED(r, TILE_ROWS) PYKLS_UNROLLED(c, TILE_PANELS) {
        sums[r][c] = _mm512_setzero_ps();
        _mm_prefetch((const char *)(p->sums + r * p->stride + c * PANEL), _MM_HINT_T1);
    }
    for (int64_t at = 0; at < pairs * PANEL; at += PANEL) {
        __m512bh b[TILE_PANELS];
        PYKLS_UNROLLED(c, TILE_PANELS)
        b[c] = PYKLS_AS(__m512bh, _mm512_loadu_si512(p->b + c * panel_length + at));
        PYKLS_UNROLLED(r, TILE_ROWS) {
            const __m512bh a = PYKLS_AS(__m512bh, _mm512_set1_epi32((int)p->a[at + r]));
            PYKLS_UNROLLED(c, TILE_PANELS) sums[r][c] = _mm512_dpbf16_ps(sums[r][c], a, b[c]);
        }
    }
    PYKLS_UNROLLED(r, TILE_ROWS) PYKLS_UNROLLED(c, TILE_PANELS) {
        const __mmask16 mask = first_lanes(r < p->rows ? p->columns - c * PANEL : 0);
        float *to = p->sums + r * p->stride + c * PANEL;
        const __m512 before = _mm512_maskz_loadu_ps(p->adds ? mask : 0, to);
        _mm512_mask_storeu_ps(to, mask, _mm512_add_ps(sums[r][c], before));
    }
}

static void multiply_block(const pykls_bf16_product *p, int64_t start, int64_t first_row) {
    const int64_t all_pairs = padded(p->terms, PYKLS_BF16_TERMS) / 2, length = all_pairs * PANEL;
    const int64_t pairs = smaller(all_pairs - start, BLOCK_PAIRS);
    const int64_t end = smaller(first_row + BLOCK_ROWS, p->rows);
    const int64_t share = pairs * TILE_ROWS / (end - first_row) + 1;
    pykls_bf16_product tile = {.stride = p->stride, .adds = p->adds || start};
    for (int64_t column = 0; column < p->columns; column += PYKLS_BF16_LANES) {
        tile.b = p->b + column * all_pairs + start * PANEL;
        tile.columns = p->columns - column;
        for (int64_t row = first_row, fetched = 0; row < end; row += TILE_ROWS) {
            // Each tile fetches its share of the next columns.
            for (int i = 0; i < share && fetched < pairs; i++, fetched++) {
                PYKLS_UNROLLED(c, TILE_PANELS)
                _mm_prefetch((const char *)(tile.b + (TILE_PANELS + c) * length + fetched * PANEL),
                             _MM_HINT_T1);
            }
            tile.a = p->a + row / PANEL * length + start * PANEL + row % PANEL;
            tile.sums = p->sums + row * p->stride + column;
            tile.rows = end - row;
            add_tile(&tile, length, pairs);
        }
    }
}

PYKLS_TARGET_END

#endif

void pykls_bf16_pack(const float *from, int64_t lanes, int64_t terms, bool is_transposed,
                     uint32_t *to) {
#ifdef PYKLS_HAS_VNNI
    (is_transposed ? pack_columns : pack_rows)(from, lanes, terms, to);
#else
    (void)from, (void)lanes, (void)terms, (void)is_transposed, (void)to;
#endif
}

void pykls_bf16_multiply(const pykls_bf16_product *product) {
#ifdef PYKLS_HAS_VNNI
    for (int64_t start = 0; 2 * start < product->terms; start += BLOCK_PAIRS) {
        for (int64_t row = 0; row < product->rows; row += BLOCK_ROWS) {
            multiply_block(product, start, row);
        }
    }
#else
    (void)product;
#endif
}
