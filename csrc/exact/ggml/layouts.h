// The structs of ggml that a device must fill in or read, as llama-cpp-python 0.3.38 lays them out.
// Most are private to ggml, so host.c probes them before anything is trusted.

#ifndef PYKLS_GGML_LAYOUTS_H
#define PYKLS_GGML_LAYOUTS_H

#include "../../pykls.h"

enum { GGML_API_VERSION = 3, GGML_CPU = 0, GGML_GPU = 1, GGML_MUST_COMPUTE = 16 };
enum { GGML_SUCCESS = 0, GGML_FAILED = -1 };

typedef void (*unused_slot)(void);
typedef struct ggml_buffer ggml_buffer;
typedef struct ggml_buffer_type ggml_buffer_type;
typedef struct ggml_backend ggml_backend;
typedef struct ggml_device ggml_device;
typedef struct ggml_registry ggml_registry;

typedef struct ggml_tensor {
    int32_t type;
    ggml_buffer *buffer;
    int64_t count[4];
    size_t stride[4];
    int32_t operation, parameters[16], flags;
    struct ggml_tensor *sources[10], *viewed;
    size_t view_offset;
    uint8_t *data;
    char name[64];
    void *extra;
    char padding[8];
} ggml_tensor;

struct ggml_buffer_type {
    const char *(*name)(ggml_buffer_type *);
    ggml_buffer *(*allocate)(ggml_buffer_type *, size_t);
    unused_slot allocate_many;
    size_t (*alignment)(ggml_buffer_type *);
    unused_slot sizes[3], is_host;
    ggml_device *device;
    void *context;
};

typedef struct {
    void (*free)(ggml_buffer *);
    void *(*base)(ggml_buffer *);
    unused_slot prepare_tensor;
    void (*fill_tensor)(ggml_buffer *, ggml_tensor *, uint8_t, size_t offset, size_t bytes);
    void (*write)(ggml_buffer *, ggml_tensor *, const void *, size_t offset, size_t bytes);
    void (*read)(ggml_buffer *, const ggml_tensor *, void *, size_t offset, size_t bytes);
    unused_slot other_copies[3];
    void (*clear)(ggml_buffer *, uint8_t);
    unused_slot reset, batched_copies[3];
} ggml_buffer_hooks;

struct ggml_buffer {
    ggml_buffer_hooks hooks;
    ggml_buffer_type *type;
    void *context;
    size_t size;
};

struct ggml_backend {
    const uint8_t *identifier;
    const char *(*name)(ggml_backend *);
    void (*free)(ggml_backend *);
    unused_slot asynchronous[6], plans[4];
    int (*compute)(ggml_backend *, void *graph);
    unused_slot events[2], optimise;
    ggml_device *device;
    void *context;
};

typedef struct {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    int32_t kind;
    const char *identifier;
    bool is_asynchronous, has_host_buffer, wraps_host_memory, has_events, supports_mapping;
} ggml_properties;

struct ggml_device {
    const char *(*name)(ggml_device *);
    const char *(*description)(ggml_device *);
    void (*memory)(ggml_device *, size_t *free_bytes, size_t *total_bytes);
    int (*kind)(ggml_device *);
    void (*properties)(ggml_device *, ggml_properties *);
    ggml_backend *(*new_backend)(ggml_device *, const char *);
    ggml_buffer_type *(*buffer_type)(ggml_device *);
    unused_slot host_buffer_type;
    ggml_buffer *(*wrap)(ggml_device *, void *, size_t, size_t);
    bool (*supports_node)(ggml_device *, const ggml_tensor *);
    bool (*supports_buffers)(ggml_device *, ggml_buffer_type *);
    unused_slot takes_over, events[3];
    ggml_registry *registry;
    void *context;
};

struct ggml_registry {
    int32_t api_version;
    const char *(*name)(ggml_registry *);
    size_t (*device_count)(ggml_registry *);
    ggml_device *(*device)(ggml_registry *, size_t);
    unused_slot (*function)(ggml_registry *, const char *);
    void *context;
};

typedef struct {
    size_t bytes;
    void *memory;
    bool without_data;
} ggml_arena_settings;

typedef void (*ggml_job)(ggml_tensor *, int thread, int threads, void *argument);

// ggml's own functions, less their prefix.
typedef struct {
    ggml_buffer *(*backend_buffer_init)(ggml_buffer_type *, ggml_buffer_hooks, void *, size_t);
    const char *(*op_desc)(const ggml_tensor *);
    int (*graph_n_nodes)(void *graph);
    ggml_tensor **(*graph_nodes)(void *graph);
    void *(*init)(ggml_arena_settings);
    void (*free)(void *arena);
    ggml_tensor *(*custom_4d)(void *arena, int type, int64_t, int64_t, int64_t, int64_t,
                              ggml_tensor **, int, ggml_job, int tasks, void *argument);
    void *(*new_graph_custom)(void *arena, size_t nodes, bool gradients);
    void (*build_forward_expand)(void *graph, ggml_tensor *);
    ggml_backend *(*backend_init_by_type)(int kind, const char *);
    void (*backend_free)(ggml_backend *);
    int (*backend_graph_compute)(ggml_backend *, void *graph);
    void (*set_cpu_threads)(ggml_backend *, int);
} ggml_host;

// False if a function is missing, or a struct is not as above.
bool pykls_find_ggml(pykls_lookup lookup, ggml_host *host);

#endif
