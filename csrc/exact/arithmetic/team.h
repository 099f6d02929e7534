// The threads that share one item: a warp on a GPU, and a single thread on a CPU.

#ifndef PYKLS_TEAM_H
#define PYKLS_TEAM_H

#include "../step.h"

#ifdef __CUDACC__

enum { TEAM_SIZE = 32 };
#define MEMBER ((int)(threadIdx.x % TEAM_SIZE))
#define EXCHANGE(value, distance) __shfl_xor_sync(0xffffffff, (value), (distance))
#define TEAM_WAIT() __syncwarp()
#define INDEPENDENT
// Each member holds one lane of a sum.
#define FOR_LANES(lane) for (int lane = MEMBER % PYKLS_WIDTH, once = 1; once; once = 0)
#define SLOT(lane) 0

PYKLS_SHARED float add_shared_lanes(const float *lanes) {
    float sum = lanes[0];
    for (int distance = 1; distance < PYKLS_WIDTH; distance *= 2) {
        sum += EXCHANGE(sum, distance);
    }
    return sum;
}

#else

enum { TEAM_SIZE = 1 };
#define MEMBER 0
#define EXCHANGE(value, distance) (value)
#define TEAM_WAIT() ((void)0)
#define FOR_LANES(lane) for (int lane = 0; lane < PYKLS_WIDTH; lane++)
#define SLOT(lane) (lane)
#define add_shared_lanes add_lanes
// An output may lie exactly on an input, which would otherwise stop the compiler from vectorising.
#if defined(__GNUC__) && !defined(__clang__)
#define INDEPENDENT _Pragma("GCC ivdep")
#else
#define INDEPENDENT
#endif

#endif

#define FOR_SHARE(i, count) INDEPENDENT for (int64_t i = MEMBER; i < (count); i += TEAM_SIZE)

PYKLS_SHARED float add_lanes(const float *l) {
    return ((l[0] + l[1]) + (l[2] + l[3])) + ((l[4] + l[5]) + (l[6] + l[7]));
}

PYKLS_SHARED int32_t max_i32(int32_t a, int32_t b) {
    return a > b ? a : b;
}

PYKLS_SHARED int32_t team_max(int32_t value) {
    for (int distance = 1; distance < TEAM_SIZE; distance *= 2) {
        value = max_i32(value, EXCHANGE(value, distance));
    }
    return value;
}

PYKLS_SHARED int64_t team_sum(int64_t value) {
    for (int distance = 1; distance < TEAM_SIZE; distance *= 2) {
        value += EXCHANGE(value, distance);
    }
    return value;
}

#endif
