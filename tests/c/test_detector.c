#include <string.h>

#include "check.h"

enum { LENGTH = 3000, MOST_BYTES = 300 };

static const pykls_channel CHANNELS[PYKLS_CHANNELS] = {{2, 1, true, 0.6, 3},
                                                       {3, 1, true, 0.4, 5},
                                                       {1, 4, false, 0.8, 5},
                                                       {PYKLS_MAX_NGRAM, 1, false, 0, 9}};

// Short pieces from a small alphabet, any bytes at all, or a long run of one.
static size_t random_piece(char *piece, uint64_t *random) {
    static const char ALPHABET[] = "ab 1#\n`|\":]\xe2\x94\x80\xe4";
    const uint32_t kind = next_random(random) % 50;
    const size_t size = kind == 0 ? MOST_BYTES : next_random(random) % 6;
    for (size_t i = 0; i < size; i++) {
        const uint32_t draw = next_random(random);
        piece[i] = kind == 1 ? (char)draw : ALPHABET[draw % (sizeof ALPHABET - 1)];
    }
    if (kind == 0) {
        memset(piece, piece[0], size);
    }
    return size;
}

// One detector takes a detour before each token, across several growths of its tables.
static void detours_leave_no_trace(void) {
    pykls_detector *straight = pykls_detector_new(CHANNELS, CHANNELS);
    pykls_detector *winding = pykls_detector_new(CHANNELS, CHANNELS);
    char piece[MOST_BYTES];
    uint64_t random = 1;
    int alarms = 0;
    for (int32_t length = 0; length < LENGTH; length++) {
        for (uint32_t left = next_random(&random) % 8; left > 0; left--) {
            const size_t size = random_piece(piece, &random);
            CHECK(pykls_detector_step(winding, piece, size, left % 2) == PYKLS_OK);
        }
        CHECK(pykls_detector_rewind(winding, length) == PYKLS_OK);
        const size_t size = random_piece(piece, &random);
        CHECK(pykls_detector_step(straight, piece, size, length < 500) == PYKLS_OK);
        CHECK(pykls_detector_step(winding, piece, size, length < 500) == PYKLS_OK);
        const pykls_finding a = pykls_detector_finding(straight);
        const pykls_finding b = pykls_detector_finding(winding);
        CHECK(a.suspicion == b.suspicion && a.onset == b.onset && a.suspect_from == b.suspect_from);
        CHECK(a.onset >= 0 && a.onset <= length + 1 && a.suspect_from <= length + 1);
        CHECK(a.scores[0] >= 0 && a.scores[0] <= 1);
        CHECK(a.stale_from == b.stale_from && a.stale_from >= 0 && a.stale_from <= length + 1);
        if (a.suspicion >= 1) {
            alarms++;
            pykls_detector_restart(straight);
            pykls_detector_restart(winding);
        }
    }
    CHECK(alarms > 0);
    CHECK(pykls_detector_rewind(winding, LENGTH + 1) == PYKLS_BAD_ARGUMENT);
    pykls_detector_free(straight);
    pykls_detector_free(winding);
}

void test_detector(void) {
    detours_leave_no_trace();
    pykls_channel other[PYKLS_CHANNELS];
    memcpy(other, CHANNELS, sizeof other);
    other[1].ngram++;
    CHECK(!pykls_detector_new(CHANNELS, other));
    other[1].baseline = 1;
    CHECK(!pykls_detector_new(other, other));
}
