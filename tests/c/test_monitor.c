#include <math.h>

#include "check.h"

enum { LENGTH = 3000 };

static const pykls_monitor_settings SMALL_MONITOR = {3, 16, 0.7, 0.3, 2.0, 0.4, 0.5, 2.0, true};

static bool same_reading(const pykls_monitor *a, const pykls_monitor *b) {
    const pykls_reading left = pykls_monitor_reading(a), right = pykls_monitor_reading(b);
    return left.score == right.score && left.statistic == right.statistic &&
           left.alarm == right.alarm;
}

// One monitor takes a detour before each token, across several growths of its table.
static void detours_leave_no_trace(void) {
    pykls_monitor *straight = pykls_monitor_new(&SMALL_MONITOR);
    pykls_monitor *winding = pykls_monitor_new(&SMALL_MONITOR);
    uint64_t random = 1;
    int alarms = 0;
    for (int32_t length = 0; length < LENGTH; length++) {
        for (uint32_t left = next_random(&random) % 40; left > 0; left--) {
            CHECK(pykls_monitor_step(winding, (int32_t)(next_random(&random) % 12), 9) == PYKLS_OK);
        }
        CHECK(pykls_monitor_rewind(winding, length) == PYKLS_OK);
        const int32_t token = (int32_t)(next_random(&random) % 12);
        const double entropy = next_random(&random) % 100 / 25.0;
        CHECK(pykls_monitor_step(straight, token, entropy) == PYKLS_OK);
        CHECK(pykls_monitor_step(winding, token, entropy) == PYKLS_OK);
        CHECK(same_reading(straight, winding));
        alarms += pykls_monitor_reading(straight).alarm;
    }
    CHECK(alarms > 0);
    pykls_monitor_free(straight);
    pykls_monitor_free(winding);
}

static void refuses_bad_arguments(void) {
    pykls_monitor_settings settings = SMALL_MONITOR;
    settings.baseline = 1;
    CHECK(!pykls_monitor_new(&settings));

    pykls_monitor *monitor = pykls_monitor_new(&SMALL_MONITOR);
    CHECK(pykls_monitor_step(monitor, 1, NAN) == PYKLS_BAD_ARGUMENT);
    CHECK(pykls_monitor_rewind(monitor, 1) == PYKLS_BAD_ARGUMENT);
    CHECK(pykls_monitor_rewind(monitor, -1) == PYKLS_BAD_ARGUMENT);
    pykls_monitor_free(monitor);
}

void test_monitor(void) {
    detours_leave_no_trace();
    refuses_bad_arguments();
}
