// The first CUDA GPU as an engine. It is a library of its own, and must be built with --fmad=false.

#include <mutex>

#include "kernels.cuh"

// The tests run this file on the CPU, with a LAUNCH of their own.
#ifndef LAUNCH
#define LAUNCH(kernel, blocks, ...) kernel<<<(blocks), WARPS_PER_BLOCK * TEAM_SIZE>>>(__VA_ARGS__)
#endif

namespace {

constexpr int64_t MAX_BLOCKS = 65535, MAX_ATTN_BLOCKS = 512;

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
    const int64_t blocks = (items + WARPS_PER_BLOCK - 1) / WARPS_PER_BLOCK;
    return (unsigned)(blocks < most ? blocks : most);
}

bool launch_flash_attn(const pykls_step &step) {
    const int64_t items = pykls_items(&step);
    const unsigned blocks = blocks_for(items, MAX_ATTN_BLOCKS);
    const size_t bytes = sizeof(float) * blocks * WARPS_PER_BLOCK * (size_t)step.src[3].ne[0];
    if (bytes > score_bytes) {
        cudaFree(scores); // which waits for the kernels that use it
        scores = (float *)allocate(bytes);
        score_bytes = scores ? bytes : 0;
    }
    if (scores) {
        LAUNCH(flash_attn, blocks, step, items, scores);
    }
    return scores != nullptr;
}

bool run(const pykls_engine *, const void *steps, size_t count) {
    const std::lock_guard<std::mutex> lock(running);
    bool launched = true;
    for (size_t index = 0; launched && index < count; index++) {
        const pykls_step &step = ((const pykls_step *)steps)[index];
        if (step.op == PYKLS_FLASH_ATTN_EXT) {
            launched = launch_flash_attn(step);
        } else if (step.op == PYKLS_MUL_MAT) {
            const int64_t fours = (step.dst.ne[0] + ROWS_PER_WARP - 1) / ROWS_PER_WARP;
            const int64_t items = fours * step.dst.ne[1] * step.dst.ne[2] * step.dst.ne[3];
            LAUNCH(mul_mat, blocks_for(items, MAX_BLOCKS), step, items);
        } else {
            const int64_t items = pykls_items(&step);
            LAUNCH(map_rows, blocks_for(items, MAX_BLOCKS), step, items);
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
