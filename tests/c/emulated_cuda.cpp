// The CUDA engine on the CPU, with a coroutine for each thread of a warp. It tests the kernels'
// logic and the engine's plumbing, but not what nvcc makes of them.

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <functional>

#define __CUDACC__
#define __device__
#define __global__
#define __grid_constant__

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, WARP = 32, STACK_BYTES = 1 << 16 };

static cudaError_t cudaMalloc(void **address, size_t bytes) {
    return (*address = malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

#define cudaFree free
#define cudaMemcpy(to, from, bytes, direction) (memcpy(to, from, bytes), cudaSuccess)
#define cudaMemset(to, value, bytes) (memset(to, value, bytes), cudaSuccess)
#define cudaGetDeviceCount(count) (*(count) = 1, cudaSuccess)
#define cudaGetErrorString(status) "no error"
#define cudaDeviceSynchronize cudaGetLastError

static cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

static struct {
    unsigned x;
} threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, members[WARP];
static std::function<void()> body;
static int finished;

// Each member runs alone up to its next wait, so a missing wait shows as a wrong result.
static void __syncwarp() {
    swapcontext(&members[threadIdx.x % WARP], &scheduler);
}

template <typename T> static T __shfl_xor_sync(unsigned, T value, int distance) {
    static T offered[WARP];
    offered[threadIdx.x % WARP] = value;
    __syncwarp();
    const T taken = offered[(threadIdx.x ^ distance) % WARP];
    __syncwarp();
    return taken;
}

static void run_member() {
    body();
    finished++;
}

static void run_warp(unsigned first_thread) {
    static char stacks[WARP][STACK_BYTES];
    for (int member = 0; member < WARP; member++) {
        getcontext(&members[member]);
        members[member].uc_stack = {stacks[member], 0, STACK_BYTES};
        members[member].uc_link = &scheduler;
        makecontext(&members[member], run_member, 0);
    }
    for (finished = 0; finished == 0;) {
        for (threadIdx.x = first_thread; threadIdx.x < first_thread + WARP; threadIdx.x++) {
            swapcontext(&scheduler, &members[threadIdx.x % WARP]);
        }
    }
    if (finished != WARP) { // on a GPU, members that disagree about a wait would hang
        abort();
    }
}

static void launch(unsigned blocks, unsigned threads, std::function<void()> kernel) {
    body = kernel;
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned first = 0; first < threads; first += WARP) {
            run_warp(first);
        }
    }
}

#define LAUNCH(kernel, blocks, ...)                                                                \
    launch(blocks, WARPS_PER_BLOCK *WARP, [&] { kernel(__VA_ARGS__); })

#include "exact/cuda/engine.cu"
