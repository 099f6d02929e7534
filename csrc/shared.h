// What compilers spell differently.

#ifndef PYKLS_SHARED_H
#define PYKLS_SHARED_H

#ifdef _MSC_VER
#define PYKLS_THREAD_LOCAL __declspec(thread)
#else
#define PYKLS_THREAD_LOCAL _Thread_local
#endif

// For code that is compiled for the CPU and for CUDA alike.
#ifdef __CUDACC__
#define PYKLS_SHARED static inline __device__
#define PYKLS_TABLE static __device__ const
#else
#define PYKLS_SHARED static inline
#define PYKLS_TABLE static const
#endif

#endif
