// An engine as a ggml device. It is given to one model, and never registered, so that no other
// model in the process can come to use it.

#include "device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../shared.h"
#include "translate.h"

static PYKLS_THREAD_LOCAL char refusal[256];

void pykls_refuse(const pykls_device *owner, const ggml_tensor *node, const char *cause) {
    if (refusal[0]) {
        return;
    }
    if (node) {
        snprintf(refusal, sizeof refusal, "it does not cover %s (%s, in %.64s)", cause,
                 owner->ggml.op_desc(node), node->name);
    } else {
        snprintf(refusal, sizeof refusal, "%s", cause);
    }
}

const char *pykls_device_refusal(void) {
    return refusal;
}

void pykls_device_forget_refusal(void) {
    refusal[0] = '\0';
}

bool pykls_device_watch(void *tensor, bool is_asking, void *device) {
    const pykls_device *owner = device;
    const ggml_tensor *node = tensor;
    const bool is_foreign = node->buffer && node->buffer->type != &owner->buffer_type;
    if (is_foreign && (node->flags & GGML_MUST_COMPUTE)) {
        pykls_translation to;
        pykls_translate(node, owner->ggml.op_desc(node), &to);
        if (to.has_step || to.refusal) {
            pykls_refuse(owner, node, "work that llama.cpp gave to another device");
        }
    }
    return !is_asking;
}

// Declining would make ggml abort, or hand the node to the CPU in silence.
static bool supports_node(ggml_device *device, const ggml_tensor *node) {
    const pykls_device *owner = device->context;
    pykls_translation to;
    pykls_translate(node, owner->ggml.op_desc(node), &to);
    if (to.refusal) {
        pykls_refuse(owner, node, to.refusal);
    }
    return true;
}

static bool supports_buffers(ggml_device *device, ggml_buffer_type *type) {
    return type->device == device;
}

static const char *device_name(ggml_device *device) {
    (void)device;
    return "pykls";
}

static const char *description(ggml_device *device) {
    return ((const pykls_device *)device->context)->engine.name;
}

// llama.cpp divides the layers among devices by this, and we are the only one.
static void memory(ggml_device *device, size_t *free_bytes, size_t *total_bytes) {
    (void)device;
    *free_bytes = *total_bytes = SIZE_MAX / 4;
}

// Only a GPU may hold the cache.
static int kind(ggml_device *device) {
    (void)device;
    return GGML_GPU;
}

static void properties(ggml_device *device, ggml_properties *found) {
    const bool is_host = ((const pykls_device *)device->context)->engine.cpu_kernels != NULL;
    *found = (ggml_properties){.name = device_name(device),
                               .description = description(device),
                               .kind = GGML_GPU,
                               .wraps_host_memory = is_host,
                               .supports_mapping = true};
    memory(device, &found->free_bytes, &found->total_bytes);
}

static ggml_buffer_type *buffer_type(ggml_device *device) {
    return &((pykls_device *)device->context)->buffer_type;
}

static const char *buffer_type_name(ggml_buffer_type *type) {
    return device_name(type->device);
}

static size_t device_count(ggml_registry *registry) {
    (void)registry;
    return 1;
}

static ggml_device *only_device(ggml_registry *registry, size_t index) {
    (void)index;
    return &((pykls_device *)registry->context)->device;
}

static const char *registry_name(ggml_registry *registry) {
    return device_name(only_device(registry, 0));
}

static unused_slot function(ggml_registry *registry, const char *name) {
    (void)registry;
    return strcmp(name, "ggml_backend_set_n_threads") ? NULL
                                                      : (unused_slot)pykls_backend_set_threads;
}

void *pykls_device_new(const pykls_engine *engine, pykls_lookup lookup) {
    pykls_device *owner = calloc(1, sizeof *owner);
    if (!owner || !pykls_find_ggml(lookup, &owner->ggml)) {
        free(owner);
        return NULL;
    }
    owner->engine = *engine;
    owner->registry = (ggml_registry){GGML_API_VERSION, registry_name, device_count,
                                      only_device,      function,      owner};
    owner->buffer_type = (ggml_buffer_type){.name = buffer_type_name,
                                            .allocate = pykls_buffer_new,
                                            .alignment = pykls_buffer_alignment,
                                            .device = &owner->device,
                                            .context = owner};
    owner->device = (ggml_device){.name = device_name,
                                  .description = description,
                                  .memory = memory,
                                  .kind = kind,
                                  .properties = properties,
                                  .new_backend = pykls_backend_new,
                                  .buffer_type = buffer_type,
                                  .wrap = pykls_buffer_around,
                                  .supports_node = supports_node,
                                  .supports_buffers = supports_buffers,
                                  .registry = &owner->registry,
                                  .context = owner};
    return owner;
}

void *pykls_device_buffer_type(void *device) {
    return buffer_type(device);
}
