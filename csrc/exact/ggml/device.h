// What the parts of our ggml device share.

#ifndef PYKLS_DEVICE_H
#define PYKLS_DEVICE_H

#include "layouts.h"

// It is the context of its own device, registry and buffer type.
typedef struct {
    ggml_device device;
    ggml_registry registry;
    ggml_buffer_type buffer_type;
    ggml_host ggml;
    pykls_engine engine;
} pykls_device;

// Keeps the first on each thread. `node` may be NULL.
void pykls_refuse(const pykls_device *owner, const ggml_tensor *node, const char *cause);

ggml_buffer *pykls_buffer_new(ggml_buffer_type *type, size_t bytes);
ggml_buffer *pykls_buffer_around(ggml_device *device, void *memory, size_t bytes, size_t unused);
size_t pykls_buffer_alignment(ggml_buffer_type *type);

ggml_backend *pykls_backend_new(ggml_device *device, const char *unused);
void pykls_backend_set_threads(ggml_backend *backend, int threads);

#endif
