// The first CUDA GPU as an engine. It is a library of its own, and must be built with --fmad=false.

#include <mutex>

#include "kernels.cuh"

// The tests run this file on the CPU, with a LAUNCH of their own.
#ifndef LAUNCH
#define LAUNCH(kernel, blocks, ...) kernel<<<(blocks), WARPS_A_BLOCK * TEAM_SIZE>>>(__VA_ARGS__)
#endif

namespace {

constexpr int64_t MOST_BLOCKS = 65535, MOST_ATTENDING_BLOCKS = 512;

std::mutex running;
float *scores;
size_t score_bytes;

void *allocate(size_t bytes) {
    void *address = nullptr;
    if (cudaMalloc(&address, bytes) != cudaSuccess) {
        cudaGetLastError(); // so that the next run is not blamed
        return nullptr;
    }
    return address;
}

void release(void *address) {
    cudaFree(address);
}

bool upload(void *address, const void *from, size_t bytes) {
    return cudaMemcpy(address, from, bytes, cudaMemcpyHostToDevice) == cudaSuccess;
}

bool download(void *to, const void *address, size_t bytes) {
    return cudaMemcpy(to, address, bytes, cudaMemcpyDeviceToHost) == cudaSuccess;
}

bool fill(void *address, uint8_t value, size_t bytes) {
    return cudaMemset(address, value, bytes) == cudaSuccess;
}

unsigned blocks_for(int64_t items, int64_t most) {
    const int64_t blocks = (items + WARPS_A_BLOCK - 1) / WARPS_A_BLOCK;
    return (unsigned)(blocks < most ? blocks : most);
}

bool launch_attention(const pykls_step &step) {
    const int64_t items = pykls_items(&step);
    const unsigned blocks = blocks_for(items, MOST_ATTENDING_BLOCKS);
    const size_t bytes = sizeof(float) * blocks * WARPS_A_BLOCK * (size_t)step.in[3].count[0];
    if (bytes > score_bytes) {
        cudaFree(scores); // which waits for the kernels that use it
        scores = (float *)allocate(bytes);
        score_bytes = scores ? bytes : 0;
    }
    if (scores) {
        LAUNCH(attend, blocks, step, items, scores);
    }
    return scores != nullptr;
}

bool run(const pykls_engine *, const void *steps, size_t count) {
    const std::lock_guard<std::mutex> lock(running);
    bool launched = true;
    for (size_t index = 0; launched && index < count; index++) {
        const pykls_step &step = ((const pykls_step *)steps)[index];
        if (step.operation == PYKLS_ATTENTION) {
            launched = launch_attention(step);
        } else if (step.operation == PYKLS_PRODUCT) {
            const int64_t fours = (step.out.count[0] + ROWS_A_WARP - 1) / ROWS_A_WARP;
            const int64_t items = fours * step.out.count[1] * step.out.count[2] * step.out.count[3];
            LAUNCH(multiply, blocks_for(items, MOST_BLOCKS), step, items);
        } else {
            const int64_t items = pykls_items(&step);
            LAUNCH(map_rows, blocks_for(items, MOST_BLOCKS), step, items);
        }
    }
    const bool started = cudaGetLastError() == cudaSuccess;
    return cudaDeviceSynchronize() == cudaSuccess && started && launched;
}

const pykls_engine ENGINE = {"cuda", allocate, release, upload, download, fill, run, nullptr};

} // namespace

// NULL, with a cause, if there is no GPU or the caller's steps are not ours.
extern "C" const pykls_engine *pykls_cuda_engine(size_t step_bytes, const char **cause) {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    const bool is_same_build = step_bytes == sizeof(pykls_step);
    *cause = is_same_build ? cudaGetErrorString(status) : "the kernels are from another build";
    return is_same_build && status == cudaSuccess && count > 0 ? &ENGINE : nullptr;
}
