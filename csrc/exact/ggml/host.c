// Finds ggml's functions, and checks its structs against ours on the CPU's device.

#include <string.h>

#include "layouts.h"

// ISO C has no cast from a data pointer to a function pointer.
static bool find(pykls_lookup lookup, const char *name, void *function) {
    void *address = lookup(name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

#define FIND(holder, name) find(lookup, #name, &(holder)->name)

typedef struct {
    ggml_backend_device *(*backend_get_device)(ggml_backend *);
    ggml_backend_reg *(*backend_dev_backend_reg)(ggml_backend_device *);
    ggml_backend_buffer_type *(*backend_cpu_buffer_type)(void);
    ggml_backend_buffer *(*backend_buft_alloc_buffer)(ggml_backend_buffer_type *, size_t);
    void (*backend_buffer_free)(ggml_backend_buffer *);
    unused_slot (*backend_reg_get_proc_address)(ggml_backend_reg *, const char *);
    const char *(*get_name)(const ggml_tensor *);
    ggml_backend_device *(*backend_buft_get_device)(ggml_backend_buffer_type *);
} probes;

// Each pointer that is compared lies just after a table of hooks, and so shows its length.
static bool has_our_layouts(const probes *probe, ggml_backend *cpu) {
    enum { SIZE = 4096 };
    ggml_backend_device *device = probe->backend_get_device(cpu);
    ggml_backend_reg *reg = probe->backend_dev_backend_reg(device);
    if (reg->api_version != GGML_BACKEND_API_VERSION || cpu->device != device ||
        device->reg != reg) {
        return false;
    }
    ggml_backend_buffer_type *buft = probe->backend_cpu_buffer_type(),
                             ours[2] = {{.device = device}};
    ggml_backend_buffer *buffer = probe->backend_buft_alloc_buffer(buft, SIZE);
    const bool knows_buffers = buffer && buffer->buft == buft && buffer->size == SIZE;
    probe->backend_buffer_free(buffer);
    const ggml_tensor tensor = {0};
    return knows_buffers && probe->backend_buft_get_device(ours) == device &&
           probe->get_name(&tensor) == tensor.name;
}

bool pykls_find_ggml(pykls_lookup lookup, ggml_host *host) {
    probes probe;
    const bool has_functions =
        FIND(host, backend_buffer_init) && FIND(host, op_desc) && FIND(host, graph_n_nodes) &&
        FIND(host, graph_nodes) && FIND(host, init) && FIND(host, free) && FIND(host, custom_4d) &&
        FIND(host, new_graph_custom) && FIND(host, build_forward_expand) &&
        FIND(host, backend_init_by_type) && FIND(host, backend_free) &&
        FIND(host, backend_graph_compute) && FIND(&probe, backend_get_device) &&
        FIND(&probe, backend_dev_backend_reg) && FIND(&probe, backend_cpu_buffer_type) &&
        FIND(&probe, backend_buft_alloc_buffer) && FIND(&probe, backend_buffer_free) &&
        FIND(&probe, backend_reg_get_proc_address) && FIND(&probe, get_name) &&
        FIND(&probe, backend_buft_get_device);
    ggml_backend *cpu =
        has_functions ? host->backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL) : NULL;
    if (!cpu) {
        return false;
    }
    host->set_n_threads = NULL;
    if (has_our_layouts(&probe, cpu)) {
        host->set_n_threads = (void (*)(ggml_backend *, int))probe.backend_reg_get_proc_address(
            cpu->device->reg, "ggml_backend_set_n_threads");
    }
    host->backend_free(cpu);
    return host->set_n_threads != NULL;
}
